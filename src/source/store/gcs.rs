//! Google Cloud Storage: its endpoint, and tokens from Google's application default credentials.

use super::{
    client::Service,
    credentials::{Credentials, Provider},
    dialect::{self, Dialect},
    http::endpoint,
};
use crate::source::{Access, Error, Result};
use http::{HeaderValue, header};
use object_store::{
    client::HttpRequest,
    gcp::{GcpCredential, GoogleCloudStorageBuilder},
};

pub struct Gcs {
    bucket: String,
    endpoint: Option<String>,
    credentials: Option<Credentials<Provider<GcpCredential>>>,
}

impl Gcs {
    pub fn new(bucket: &str, access: &Access) -> Result<Self> {
        let builder = GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket);
        let build = move |retry| {
            Ok(builder
                .clone()
                .with_retry(retry)
                .build()?
                .credentials()
                .clone())
        };
        Ok(Self {
            bucket: bucket.into(),
            endpoint: access.endpoint_url.as_deref().map(endpoint).transpose()?,
            credentials: (!access.no_sign_request).then(|| Credentials::provided(build)),
        })
    }
}

#[async_trait::async_trait]
impl Service for Gcs {
    fn dialect(&self) -> &'static Dialect {
        &dialect::GCS
    }

    fn endpoint(&self) -> Option<&str> {
        self.endpoint.as_deref()
    }

    fn url(&self) -> String {
        let endpoint = self.endpoint().unwrap_or("https://storage.googleapis.com");
        format!("{endpoint}/{}", self.bucket)
    }

    async fn sign(&self, request: &mut HttpRequest) -> Result<()> {
        let headers = request.headers_mut();
        // Otherwise an object that is stored compressed comes expanded, whole, and of another size.
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        if let Some(credentials) = &self.credentials {
            let bearer = format!("Bearer {}", credentials.credential().await?.bearer).try_into();
            let bearer =
                bearer.map_err(|_| Error::Failed("the access token is malformed".into()))?;
            headers.insert(header::AUTHORIZATION, bearer);
        }
        Ok(())
    }

    async fn reload_credentials(&self) -> bool {
        Credentials::reload_any(&self.credentials).await
    }
}
