//! Amazon S3 and its kin: the endpoint, the region and the AWS credential chain.
//!
//! The region needs no request of its own. The first refusal that names another one corrects it.

use super::{
    client::{Refusal, Service, is_word},
    credentials::{Credentials, Loaded, variable},
    dialect::{self, Dialect},
    http::{describe, endpoint},
};
use crate::source::{Access, Error, Result};
use aws_config::{
    Region,
    default_provider::credentials::DefaultCredentialsChain,
    environment::EnvironmentVariableRegionProvider,
    meta::region::RegionProviderChain,
    profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider},
    provider_config::ProviderConfig,
};
use aws_credential_types::provider::{ProvideCredentials, error::CredentialsError};
use aws_types::service_config::ServiceConfigKey;
use object_store::{
    aws::{AwsAuthorizer, AwsCredential},
    client::HttpRequest,
};
use parking_lot::RwLock;
use std::{path::PathBuf, sync::Arc};

pub struct S3 {
    bucket: String,
    endpoint: Option<String>,
    region: RwLock<Arc<str>>,
    credentials: Option<Credentials<AwsCredential>>,
}

impl S3 {
    pub async fn new(bucket: &str, access: &Access) -> Result<Self> {
        let region = configured_region(access).await;
        if !is_word(region.as_ref()) {
            return Err(Error::Failed(format!(
                "{:?} is not a region",
                region.as_ref()
            )));
        }
        let url = match &access.endpoint_url {
            Some(url) => Some(url.clone()),
            None => configured_endpoint(access, &region).await,
        };
        let profile = access.profile.clone();
        Ok(Self {
            bucket: bucket.into(),
            endpoint: url.as_deref().map(endpoint).transpose()?,
            region: RwLock::new(region.as_ref().into()),
            credentials: (!access.no_sign_request)
                .then(|| Credentials::new(move || load(profile.clone(), region.clone()))),
        })
    }

    /// The zone of an S3 Express bucket, which is named `NAME--ZONE--x-s3`.
    fn express_zone(&self) -> Option<&str> {
        Some(self.bucket.strip_suffix("--x-s3")?.rsplit_once("--")?.1)
    }
}

#[async_trait::async_trait]
impl Service for S3 {
    fn dialect(&self) -> &'static Dialect {
        match self.express_zone() {
            Some(_) => &dialect::S3_EXPRESS,
            None => &dialect::S3,
        }
    }

    fn endpoint(&self) -> Option<&str> {
        self.endpoint.as_deref()
    }

    fn url(&self) -> String {
        let bucket = &self.bucket;
        if let Some(endpoint) = &self.endpoint {
            return format!("{endpoint}/{bucket}");
        }
        let region = self.region.read();
        let country = if region.starts_with("cn-") { ".cn" } else { "" };
        let domain = format_args!("{region}.amazonaws.com{country}");
        match self.express_zone() {
            Some(zone) => format!("https://{bucket}.s3express-{zone}.{domain}"),
            // Such a name is no host name, or none that Amazon's certificate covers.
            None if bucket.contains(|c: char| c.is_ascii_uppercase() || "._".contains(c)) => {
                format!("https://s3.{domain}/{bucket}")
            }
            None => format!("https://{bucket}.s3.{domain}"),
        }
    }

    async fn sign(&self, request: &mut HttpRequest) -> Result<()> {
        let Some(credentials) = &self.credentials else {
            return Ok(());
        };
        let credential = credentials.get().await?;
        let service = self.express_zone().map_or("s3", |_| "s3express");
        let region = self.region.read().clone();
        AwsAuthorizer::new(&credential.value, service, &region)
            // What is written carries hashes of its own.
            .with_sign_payload(request.body().is_empty())
            .try_authorize(request, None)
            .map_err(|error| {
                Error::Failed(format!(
                    "cannot sign with these credentials: {}",
                    describe(&error)
                ))
            })
    }

    async fn reload_credentials(&self) -> bool {
        Credentials::reload_any(&self.credentials).await
    }

    fn relocate(&self, refusal: &Refusal) -> bool {
        let region = refusal
            .region
            .as_deref()
            .filter(|_| refusal.may_be_misdirected());
        region
            .map(|region| *self.region.write() = region.into())
            .is_some()
    }
}

pub fn ca_bundle() -> Option<PathBuf> {
    variable("AWS_CA_BUNDLE").map(Into::into)
}

async fn configured_region(access: &Access) -> Region {
    let mut from_profile = ProfileFileRegionProvider::builder();
    if let Some(profile) = &access.profile {
        from_profile = from_profile.profile_name(profile);
    }
    let chain = RegionProviderChain::first_try(access.region.clone().map(Region::new))
        .or_else(EnvironmentVariableRegionProvider::new())
        .or_else(from_profile.build());
    let region = chain
        .region()
        .await
        .filter(|region| !region.as_ref().is_empty());
    region.unwrap_or(Region::from_static("us-east-1"))
}

async fn configured_endpoint(access: &Access, region: &Region) -> Option<String> {
    let mut loader = aws_config::from_env()
        .region(region.clone())
        .no_credentials();
    if let Some(profile) = &access.profile {
        loader = loader.profile_name(profile);
    }
    let config = loader.load().await;
    let key = ServiceConfigKey::builder()
        .service_id("S3")
        .env("AWS_ENDPOINT_URL")
        .profile("endpoint_url");
    let for_s3 = config
        .service_config()
        .zip(key.build().ok())
        .and_then(|(all, key)| all.load_config(key));
    for_s3.or(config.endpoint_url().map(Into::into))
}

/// Builds the providers anew, because each reads its files only once.
async fn load(profile: Option<String>, region: Region) -> Result<Loaded<AwsCredential>> {
    let found = match &profile {
        // As in the AWS command line, a profile that is asked for wins over the environment.
        Some(profile) => {
            let config = ProviderConfig::without_region().with_region(Some(region));
            let provider = ProfileFileCredentialsProvider::builder()
                .configure(&config)
                .profile_name(profile);
            provider.build().provide_credentials().await
        }
        None => {
            let chain = DefaultCredentialsChain::builder()
                .region(region)
                .build()
                .await;
            chain.provide_credentials().await
        }
    };
    let found = found.map_err(|error| {
        Error::Unavailable(match (&error, &profile) {
            (CredentialsError::CredentialsNotLoaded(_), Some(profile)) => {
                format!("the AWS profile {profile:?} does not exist or has no credentials")
            }
            (CredentialsError::CredentialsNotLoaded(_), None) => {
                "no AWS credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, \
                 or use --profile or --no-sign-request"
                    .into()
            }
            _ => format!("cannot load AWS credentials: {}", describe(&error)),
        })
    })?;
    Ok(Loaded {
        expiry: found.expiry(),
        value: AwsCredential {
            key_id: found.access_key_id().into(),
            secret_key: found.secret_access_key().into(),
            token: found.session_token().map(Into::into),
        },
    })
}
