//! Google Cloud Storage: its endpoint, and tokens from Google's application default credentials.

use super::{
    client::{Call, Service},
    credentials::{Credentials, Provider, variable},
    dialect::{self, Dialect},
    http::endpoint,
};
use crate::source::{Access, Error, Result};
use google_cloud_auth::credentials::{AccessTokenCredentials, Builder};
use http::{HeaderValue, header};
use object_store::{
    CredentialProvider, RetryConfig,
    client::HttpRequest,
    gcp::{GcpCredential, GoogleCloudStorageBuilder},
};
use serde_json::Value;
use std::{path::PathBuf, sync::Arc};

pub struct Gcs {
    bucket: String,
    endpoint: Option<String>,
    credentials: Option<Credentials<Provider<GcpCredential>>>,
    /// The project that pays for requests, if the user has agreed to that.
    billed_project: Option<HeaderValue>,
}

impl Gcs {
    pub fn new(bucket: &str, access: &Access) -> Result<Self> {
        let builder = GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket);
        let build = move |retry| provider(builder.clone(), retry);
        Ok(Self {
            bucket: bucket.into(),
            endpoint: access.endpoint_url.as_deref().map(endpoint).transpose()?,
            credentials: (!access.no_sign_request).then(|| Credentials::provided(build)),
            billed_project: access.requester_pays.then(billed_project).transpose()?,
        })
    }
}

/// `object_store` knows service accounts, users and the metadata server. It refuses any other kind
/// of credentials file, which then goes to Google's own library.
fn provider(
    builder: GoogleCloudStorageBuilder,
    retry: RetryConfig,
) -> object_store::Result<Provider<GcpCredential>> {
    let error = match builder.with_retry(retry).build() {
        Ok(store) => return Ok(store.credentials().clone()),
        Err(error) => error,
    };
    match credentials_file()["type"].as_str() {
        None | Some("service_account" | "authorized_user") => Err(error),
        Some(_) => {
            let credentials = Builder::default().build_access_token_credentials();
            Ok(Arc::new(Exchanged(credentials.map_err(wrapped)?)))
        }
    }
}

/// Tokens that are had in exchange for another identity, as with workload identity federation.
#[derive(Debug)]
struct Exchanged(AccessTokenCredentials);

#[async_trait::async_trait]
impl CredentialProvider for Exchanged {
    type Credential = GcpCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<GcpCredential>> {
        let bearer = self.0.access_token().await.map_err(wrapped)?.token;
        Ok(Arc::new(GcpCredential { bearer }))
    }
}

fn wrapped(error: impl std::error::Error + Send + Sync + 'static) -> object_store::Error {
    object_store::Error::Generic {
        store: "GCS",
        source: Box::new(error),
    }
}

/// The application default credentials, or null if there is no such file.
fn credentials_file() -> Value {
    let gclouds =
        || Some(std::env::home_dir()?.join(".config/gcloud/application_default_credentials.json"));
    let path = variable("GOOGLE_APPLICATION_CREDENTIALS").map(PathBuf::from);
    let bytes = path
        .or_else(gclouds)
        .and_then(|path| std::fs::read(path).ok());
    serde_json::from_slice(&bytes.unwrap_or_default()).unwrap_or_default()
}

fn billed_project() -> Result<HeaderValue> {
    let file = credentials_file();
    let in_file = |field: &str| file[field].as_str().map(String::from);
    let project = variable("GOOGLE_CLOUD_QUOTA_PROJECT")
        .or_else(|| in_file("quota_project_id"))
        .or_else(|| variable("GOOGLE_CLOUD_PROJECT"))
        .or_else(|| in_file("project_id"));
    project.and_then(|it| it.try_into().ok()).ok_or_else(|| {
        Error::Failed(
            "--requester-pays needs a project to bill; set GOOGLE_CLOUD_QUOTA_PROJECT".into(),
        )
    })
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

    async fn sign(&self, request: &mut HttpRequest, _: &Call<'_>) -> Result<()> {
        let headers = request.headers_mut();
        if let Some(project) = &self.billed_project {
            headers.insert("x-goog-user-project", project.clone());
        }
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
