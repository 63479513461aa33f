//! What the AWS profile and the environment say about reaching S3.

use super::files::Profile;
use crate::source::{
    Access, Error, Result,
    store::{
        credentials::{Loaded, variable},
        http::{describe, endpoint},
        refusal::is_word,
    },
};
use aws_config::{
    Region,
    ecs::EcsCredentialsProvider,
    environment::EnvironmentVariableCredentialsProvider,
    imds::{credentials::ImdsCredentialsProvider, region::ImdsRegionProvider},
    meta::{credentials::CredentialsProviderChain, region::ProvideRegion},
    profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider},
    provider_config::ProviderConfig,
    web_identity_token::WebIdentityTokenCredentialsProvider,
};
use aws_credential_types::provider::{ProvideCredentials, error::CredentialsError};
use aws_smithy_runtime_api::client::identity::Identity;
use aws_types::{SdkConfig, service_config::ServiceConfigKey};
use std::{path::PathBuf, time::Duration};

const DEFAULT_REGION: Region = Region::from_static("us-east-1");
/// An instance answers in a millisecond, and any other host may never.
const INSTANCE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Settings {
    pub region: Region,
    pub endpoint: Option<String>,
    /// Whether the bucket goes in the path and not in the host name, if the profile says.
    pub path_style: Option<bool>,
    pub fips: bool,
    pub dual_stack: bool,
    pub accelerate: bool,
    pub ca_bundle: Option<PathBuf>,
}

impl Settings {
    pub async fn load(access: &Access) -> Result<Self> {
        let profile = match access.reads_aws_config {
            true => Some(Profile::load(access.profile.as_deref()).await?),
            false => None,
        };
        let config = match &profile {
            Some(profile) => {
                let loader = aws_config::from_env()
                    .region(DEFAULT_REGION)
                    .no_credentials();
                let loader = loader.profile_files(profile.files.clone());
                loader.profile_name(&profile.name).load().await
            }
            None => SdkConfig::builder().build(),
        };
        let url = access.endpoint_url.clone();
        let url = url
            .or_else(|| setting(&config, "AWS_ENDPOINT_URL", "endpoint_url"))
            .or_else(|| {
                config
                    .endpoint_url()
                    .filter(|it| !it.trim().is_empty())
                    .map(Into::into)
            });
        let endpoint = url.as_deref().map(endpoint).transpose()?;
        let section = setting(&config, "", "s3").unwrap_or_default();
        let nested = |name: &str| {
            let mut lines = section.lines().filter_map(|line| line.split_once('='));
            let value = lines
                .rfind(|(key, _)| key.trim() == name)
                .map(|(_, it)| it.into());
            // It may also be in the profile's `services` section, or not be nested at all.
            let value: String = value.or_else(|| setting(&config, "", name))?;
            Some(value.trim().to_ascii_lowercase())
        };
        let is_set = |name| nested(name).is_some_and(|value| value == "true");
        Ok(Self {
            region: region(access, profile, endpoint.as_deref().is_none_or(is_amazons)).await?,
            endpoint,
            path_style: match nested("addressing_style").as_deref() {
                Some("path") => Some(true),
                Some("virtual") => Some(false),
                _ => None,
            },
            fips: config.use_fips() == Some(true),
            dual_stack: config.use_dual_stack() == Some(true) || is_set("use_dualstack_endpoint"),
            accelerate: is_set("use_accelerate_endpoint"),
            ca_bundle: setting(&config, "AWS_CA_BUNDLE", "ca_bundle").map(Into::into),
        })
    }
}

pub fn is_amazons(endpoint: &str) -> bool {
    endpoint.contains(".amazonaws.com") || endpoint.contains(".api.aws")
}

/// A setting from the environment or else from the profile. One for S3 wins over a general one.
/// A blank one counts as not set.
fn setting(config: &SdkConfig, name: &str, profile_key: &str) -> Option<String> {
    let load = |name| {
        let key = ServiceConfigKey::builder()
            .service_id("S3")
            .env(name)
            .profile(profile_key);
        config.service_config()?.load_config(key.build().ok()?)
    };
    let is_set = |value: &String| !value.trim().is_empty();
    let first = Some(load(name)?).filter(is_set);
    first
        .or_else(|| variable(name))
        .or_else(|| load("").filter(is_set))
}

/// The instance's region says nothing about a store that is not Amazon's.
async fn region(access: &Access, profile: Option<Profile>, is_amazons: bool) -> Result<Region> {
    let named = access
        .region
        .clone()
        .filter(|it| !it.is_empty())
        .or_else(|| variable("AWS_REGION"))
        .or_else(|| variable("AWS_DEFAULT_REGION"));
    let mut region = named.map(Region::new);
    if let (None, Some(Profile { files, name })) = (&region, profile) {
        let provider = ProfileFileRegionProvider::builder()
            .profile_files(files)
            .profile_name(name)
            .build();
        region = ProvideRegion::region(&provider)
            .await
            .filter(|it| !it.as_ref().is_empty());
    }
    if region.is_none() && is_amazons {
        let instance = ImdsRegionProvider::builder().build();
        let answer = tokio::time::timeout(INSTANCE_TIMEOUT, instance.region()).await;
        region = answer.ok().flatten().filter(|it| is_word(it.as_ref()));
    }
    match region.unwrap_or(DEFAULT_REGION) {
        region if is_word(region.as_ref()) => Ok(region),
        region => Err(Error::Failed(format!(
            "{:?} is not a region",
            region.as_ref()
        ))),
    }
}

/// Builds the providers anew, because each reads its files only once.
pub async fn load_credentials(profile: Option<String>, region: Region) -> Result<Loaded<Identity>> {
    // A file that is being rewritten may be whole again at the next attempt.
    let files = Profile::load(profile.as_deref()).await;
    let Profile { files, name } = files.map_err(|error| Error::Unavailable(error.to_string()))?;
    let config = ProviderConfig::without_region().with_region(Some(region));
    let from_files = ProfileFileCredentialsProvider::builder()
        .configure(&config)
        .profile_files(files)
        .profile_name(name)
        .build();
    let found = match &profile {
        // As in the AWS command line, a profile that is asked for wins over the environment.
        Some(_) => from_files.provide_credentials().await,
        // This is the SDK's default chain, which cannot be given the files' contents.
        None => {
            let web_identity = WebIdentityTokenCredentialsProvider::builder().configure(&config);
            let container = EcsCredentialsProvider::builder().configure(&config);
            let instance = ImdsCredentialsProvider::builder().configure(&config);
            let chain = CredentialsProviderChain::first_try(
                "Environment",
                EnvironmentVariableCredentialsProvider::new(),
            )
            .or_else("Profile", from_files)
            .or_else("WebIdentityToken", web_identity.build())
            .or_else("EcsContainer", container.build())
            .or_else("Ec2InstanceMetadata", instance.build());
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
        value: found.into(),
    })
}
