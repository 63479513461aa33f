//! Amazon S3 and its kin, addressed and signed by the AWS SDK's crates.
//!
//! Nothing needs a request of its own. The first refusal that names another region, wants the
//! bucket in the host name or shows that this host's clock is wrong corrects all later requests.

mod address;
mod files;
mod settings;

use super::{
    client::{Call, Service},
    credentials::{Credentials, variable},
    dialect::{self, Dialect},
    http::{describe, resolves},
    refusal::Refusal,
};
use crate::source::{Access, Error, Result};
use address::Address;
use aws_config::Region;
use aws_sigv4::{
    http_request::{
        PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings,
        UriPathNormalizationMode, sign,
    },
    sign::v4::SigningParams,
};
use aws_smithy_runtime_api::{box_error::BoxError, client::identity::Identity};
use base64::{Engine, prelude::BASE64_STANDARD};
use chrono::{DateTime, TimeDelta, Utc};
use http::{HeaderMap, HeaderValue};
use md5::{Digest, Md5};
use object_store::client::HttpRequest;
use parking_lot::{Mutex, RwLock};
use settings::{Settings, load_credentials};
use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

const CUSTOMER_KEY_VARIABLE: &str = "AICACHE_SSE_CUSTOMER_KEY";
/// A server's `Date` is not exact, and it allows signatures a difference of several minutes.
const NEGLIGIBLE_SKEW: TimeDelta = TimeDelta::minutes(1);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);

pub struct S3 {
    bucket: String,
    endpoint: Option<String>,
    ca_bundle: Option<PathBuf>,
    dialect: &'static Dialect,
    settings: Mutex<Settings>,
    address: RwLock<Arc<Address>>,
    /// How far the server's clock is ahead of this host's.
    skew: RwLock<TimeDelta>,
    credentials: Option<Credentials<Identity>>,
    requester_pays: bool,
    /// The headers that open an object which is encrypted with its owner's key (SSE-C).
    customer_key: Option<HeaderMap>,
}

impl S3 {
    pub async fn new(bucket: &str, access: &Access) -> Result<Self> {
        let mut settings = Settings::load(access).await?;
        let mut address = Address::resolve(bucket, &settings)?;
        // The profile's style may be meant for another store, and this one has no such host names.
        if let (Some(false), Some(endpoint)) = (settings.path_style, &settings.endpoint)
            && resolves(&address.url, LOOKUP_TIMEOUT).await == Some(false)
            && resolves(endpoint, LOOKUP_TIMEOUT).await == Some(true)
        {
            settings.path_style = Some(true);
            address = Address::resolve(bucket, &settings)?;
        }
        let (profile, region) = (access.profile.clone(), settings.region.clone());
        let load = move || load_credentials(profile.clone(), region.clone());
        Ok(Self {
            bucket: bucket.into(),
            endpoint: settings.endpoint.clone(),
            ca_bundle: settings.ca_bundle.clone(),
            dialect: match address.is_directory_bucket {
                true => &dialect::S3_EXPRESS,
                false => &dialect::S3,
            },
            settings: Mutex::new(settings),
            address: RwLock::new(Arc::new(address)),
            skew: RwLock::default(),
            credentials: (!access.no_sign_request).then(|| Credentials::new(load)),
            requester_pays: access.requester_pays,
            customer_key: variable(CUSTOMER_KEY_VARIABLE)
                .map(customer_key)
                .transpose()?,
        })
    }

    fn authorize(
        &self,
        request: &mut HttpRequest,
        identity: &Identity,
    ) -> std::result::Result<(), BoxError> {
        let mut settings = SigningSettings::default();
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        // Google's and Cloudflare's front ends rewrite this header before the signature is checked.
        let excluded = settings.excluded_headers.get_or_insert_default();
        excluded.push("accept-encoding".into());
        let address = self.address.read().clone();
        let now = DateTime::<Utc>::from(SystemTime::now()) + *self.skew.read();
        let params = SigningParams::builder()
            .identity(identity)
            .region(&address.signing_region)
            .name(&address.signing_name)
            .time(now.into())
            .settings(settings)
            .build()?;
        // What is written carries hashes of its own.
        let body = match request.body().is_empty() {
            true => SignableBody::empty(),
            false => SignableBody::UnsignedPayload,
        };
        let headers = request.headers().iter();
        let headers = headers.filter_map(|(name, it)| Some((name.as_str(), it.to_str().ok()?)));
        let (method, url) = (request.method().as_str(), request.uri().to_string());
        let signable = SignableRequest::new(method, url, headers, body)?;
        let (instructions, _) = sign(signable, &params.into())?.into_parts();
        // The library's own way to apply them panics on a key id that no header can carry.
        for header in instructions.into_parts().0 {
            request
                .headers_mut()
                .insert(header.name(), header.value().try_into()?);
        }
        Ok(())
    }

    fn correct_clock(&self, server_time: SystemTime) -> bool {
        let measured =
            DateTime::<Utc>::from(server_time) - DateTime::<Utc>::from(SystemTime::now());
        // A signature cannot carry a year of five digits, and no real clock is that wrong.
        let is_credible = measured.abs() < TimeDelta::days(100 * 365);
        let mut skew = self.skew.write();
        let differs = is_credible && (measured - *skew).abs() > NEGLIGIBLE_SKEW;
        if differs {
            *skew = measured;
        }
        differs
    }
}

#[async_trait::async_trait]
impl Service for S3 {
    fn dialect(&self) -> &'static Dialect {
        self.dialect
    }

    fn endpoint(&self) -> Option<&str> {
        self.endpoint.as_deref()
    }

    fn url(&self) -> String {
        self.address.read().url.clone()
    }

    fn ca_bundle(&self) -> Option<&Path> {
        self.ca_bundle.as_deref()
    }

    fn has_customer_key(&self) -> bool {
        self.customer_key.is_some()
    }

    async fn sign(&self, request: &mut HttpRequest, call: &Call<'_>) -> Result<()> {
        let headers = request.headers_mut();
        if self.requester_pays {
            headers.insert("x-amz-request-payer", HeaderValue::from_static("requester"));
        }
        if let Some(key) = self
            .customer_key
            .as_ref()
            .filter(|_| call.with_customer_key)
        {
            headers.extend(key.clone());
        }
        let Some(credentials) = &self.credentials else {
            return Ok(());
        };
        let identity = credentials.get().await?;
        self.authorize(request, &identity.value).map_err(|error| {
            let cause = describe(&*error);
            Error::Failed(format!("cannot sign with these credentials: {cause}"))
        })
    }

    async fn reload_credentials(&self) -> bool {
        Credentials::reload_any(&self.credentials).await
    }

    fn adapt(&self, refusal: &Refusal) -> bool {
        if let Some(server_time) = refusal.server_time {
            return self.correct_clock(server_time);
        }
        let mut settings = self.settings.lock();
        match &refusal.region {
            _ if refusal.wants_bucket_in_host() => settings.path_style = Some(false),
            Some(region) if region != settings.region.as_ref() => {
                settings.region = Region::new(region.clone());
            }
            _ => return false,
        }
        let Ok(address) = Address::resolve(&self.bucket, &settings) else {
            return false;
        };
        let before = std::mem::replace(&mut *self.address.write(), Arc::new(address.clone()));
        *before != address
    }
}

/// The headers for a key that is given in base64. The error does not repeat it.
fn customer_key(encoded: String) -> Result<HeaderMap> {
    let headers = || -> Option<HeaderMap> {
        let key = BASE64_STANDARD
            .decode(&encoded)
            .ok()
            .filter(|key| key.len() == 32)?;
        let digest = BASE64_STANDARD.encode(Md5::digest(key));
        let header = |(name, value): (&str, &str)| {
            let name = format!("x-amz-server-side-encryption-customer-{name}");
            Some((name.try_into().ok()?, value.try_into().ok()?))
        };
        let fields = [
            ("algorithm", "AES256"),
            ("key", &encoded),
            ("key-md5", &digest),
        ];
        fields.into_iter().map(header).collect()
    };
    headers().ok_or_else(|| {
        Error::Failed(format!(
            "{CUSTOMER_KEY_VARIABLE} must be 32 bytes in base64"
        ))
    })
}
