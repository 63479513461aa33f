//! Azure Blob Storage: the account, its endpoint and its credentials, all from the environment.

use super::{
    client::{Call, Service},
    credentials::{Credentials, Provider, variable},
    dialect::{self, Dialect},
    http::endpoint,
};
use crate::source::{Access, Error, Result};
use http::HeaderValue;
use object_store::{
    azure::{AzureAuthorizer, AzureConfigKey as Key, AzureCredential, MicrosoftAzureBuilder},
    client::HttpRequest,
};

/// Without it, an anonymous request is served by the rules of 2009.
const API_VERSION: &str = "2023-11-03";

pub struct Azure {
    container: String,
    account: String,
    endpoint: String,
    credentials: Option<Credentials<Provider<AzureCredential>>>,
}

impl Azure {
    pub fn new(container: &str, access: &Access) -> Result<Self> {
        let connection = variable("AZURE_STORAGE_CONNECTION_STRING").unwrap_or_default();
        let field = |name| field(&connection, name);
        let mut builder = MicrosoftAzureBuilder::from_env().with_container_name(container);
        // The names that Azure's own tools use, which `object_store` does not read.
        for (key, value) in [
            (
                Key::AccountName,
                field("AccountName").or_else(|| variable("AZURE_STORAGE_ACCOUNT")),
            ),
            (
                Key::AccessKey,
                field("AccountKey").or_else(|| variable("AZURE_STORAGE_KEY")),
            ),
            (Key::SasKey, field("SharedAccessSignature")),
            (
                Key::Endpoint,
                access
                    .endpoint_url
                    .clone()
                    .or_else(|| field("BlobEndpoint")),
            ),
        ] {
            if let Some(value) = value {
                builder = builder.with_config(key, value);
            }
        }
        let setting = |key| builder.get_config_value(&key);
        let signs_with_key = !access.no_sign_request && setting(Key::AccessKey).is_some();
        let (account, url) = match (setting(Key::AccountName), setting(Key::Endpoint)) {
            (Some(account), Some(url)) => (account, url),
            (None, Some(url)) if !signs_with_key => (String::new(), url),
            (Some(account), None) => {
                let suffix = field("EndpointSuffix").unwrap_or("core.windows.net".into());
                let url = format!("https://{account}.blob.{suffix}");
                (account, url)
            }
            (None, _) => {
                return Err(Error::Failed(
                    "az:// needs a storage account; set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING".into(),
                ));
            }
        };
        let endpoint = endpoint(&url)?;
        let builder = builder
            .with_account(&account)
            .with_endpoint(endpoint.clone());
        let build = move |retry| {
            Ok(builder
                .clone()
                .with_retry(retry)
                .build()?
                .credentials()
                .clone())
        };
        Ok(Self {
            container: container.into(),
            account,
            endpoint,
            credentials: (!access.no_sign_request).then(|| Credentials::provided(build)),
        })
    }
}

/// One value of a connection string, which has the form `Name=value;Name=value`.
fn field(connection: &str, name: &str) -> Option<String> {
    let mut fields = connection
        .split(';')
        .filter_map(|field| field.split_once('='));
    let (_, value) = fields.find(|(key, _)| key.trim().eq_ignore_ascii_case(name))?;
    Some(value.trim().into())
}

#[async_trait::async_trait]
impl Service for Azure {
    fn dialect(&self) -> &'static Dialect {
        &dialect::AZURE
    }

    fn endpoint(&self) -> Option<&str> {
        Some(&self.endpoint)
    }

    fn url(&self) -> String {
        format!("{}/{}", self.endpoint, self.container)
    }

    async fn sign(&self, request: &mut HttpRequest, _: &Call<'_>) -> Result<()> {
        request
            .headers_mut()
            .insert("x-ms-version", HeaderValue::from_static(API_VERSION));
        let Some(credentials) = &self.credentials else {
            return Ok(());
        };
        AzureAuthorizer::new(&*credentials.credential().await?, &self.account)
            .try_authorize(request)
            .map_err(|_| Error::Failed("the Azure credentials are malformed".into()))
    }

    async fn reload_credentials(&self) -> bool {
        Credentials::reload_any(&self.credentials).await
    }
}
