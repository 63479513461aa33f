//! Pools of HTTP/1.1 connections, made to be cheap when there are hundreds.

use crate::source::{Error, Result};
use futures_util::future::BoxFuture;
use http::Uri;
use hyper::body::Incoming;
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::{
    client::{
        legacy::{
            Client, ResponseFuture,
            connect::{Connect, HttpConnector, dns::Name, proxy::Tunnel},
        },
        proxy::matcher::Matcher,
    },
    rt::{TokioExecutor, TokioTimer},
};
use object_store::client::HttpRequest;
use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    task::{Context, Poll},
    time::Duration,
};
use tokio::{sync::Mutex, time::Instant};

/// Left alone, each connection's buffer would grow to 400 KB.
const BUFFER_BYTES: usize = 32 << 10;
/// S3 closes a connection that has been idle for 20 s.
const IDLE: Duration = Duration::from_secs(15);
const CONNECT: Duration = Duration::from_secs(5);
const ADDRESS_LIFETIME: Duration = Duration::from_secs(1);

pub type Response = http::Response<Incoming>;

type Pool = Box<dyn Fn(HttpRequest) -> ResponseFuture + Send + Sync>;

/// A redirect can lead to any host, so there is a pool for each way of reaching one.
pub struct Http {
    tcp: HttpConnector<Resolver>,
    ca_bundle: Option<PathBuf>,
    proxies: Matcher,
    plain: Pool,
    /// These are made when first needed, because loading certificates takes time and can fail.
    tls: OnceLock<Result<Pool>>,
    tls_by_proxy: OnceLock<Result<Pool>>,
}

impl Http {
    /// Trusts the certificates in `ca_bundle`, or else the system's. Fails if `url` needs
    /// certificates and there are none.
    pub fn new(url: &str, ca_bundle: Option<&Path>) -> Result<Self> {
        let url: Uri = url
            .parse()
            .map_err(|error| Error::Failed(describe(&error)))?;
        let mut tcp = HttpConnector::new_with_resolver(Resolver::default());
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT));
        tcp.enforce_http(false);
        let http = Self {
            plain: pool(tcp.clone()),
            tcp,
            ca_bundle: ca_bundle.map(Into::into),
            proxies: Matcher::from_env(),
            tls: OnceLock::new(),
            tls_by_proxy: OnceLock::new(),
        };
        http.pool_for(&url).map(drop)?;
        Ok(http)
    }

    fn pool_for(&self, url: &Uri) -> Result<&Pool> {
        if url.scheme_str() == Some("http") {
            return Ok(&self.plain);
        }
        let tls = || -> Result<_> {
            let config = tls_config(self.ca_bundle.as_deref())?;
            let builder = HttpsConnectorBuilder::new().with_tls_config(config);
            Ok(builder.https_only().enable_http1())
        };
        let made = match self.proxies.intercept(url) {
            None => self
                .tls
                .get_or_init(|| Ok(pool(tls()?.wrap_connector(self.tcp.clone())))),
            Some(proxy) => self.tls_by_proxy.get_or_init(|| {
                let mut tunnel = Tunnel::new(proxy.uri().clone(), self.tcp.clone());
                if let Some(auth) = proxy.basic_auth() {
                    tunnel = tunnel.with_auth(auth.clone());
                }
                Ok(pool(tls()?.wrap_connector(tunnel)))
            }),
        };
        made.as_ref().map_err(Error::clone)
    }

    pub async fn send(&self, request: HttpRequest) -> Result<Response> {
        self.pool_for(request.uri())?(request)
            .await
            .map_err(|error| {
                let cause = describe(std::error::Error::source(&error).unwrap_or(&error));
                // This is how rustls describes an answer in plain HTTP.
                Error::Unavailable(match cause.contains("InvalidContentType") {
                    true => "the server does not speak TLS; try http:// for the endpoint".into(),
                    false => cause,
                })
            })
    }
}

fn pool(connector: impl Connect + Clone + Send + Sync + 'static) -> Pool {
    let client = Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE)
        .http1_max_buf_size(BUFFER_BYTES)
        .build(connector);
    Box::new(move |request| client.request(request))
}

fn tls_config(ca_bundle: Option<&Path>) -> Result<rustls::ClientConfig> {
    let found = match ca_bundle {
        Some(_) => rustls_native_certs::load_certs_from_paths(ca_bundle, None),
        None => rustls_native_certs::load_native_certs(),
    };
    let mut roots = rustls::RootCertStore::empty();
    if roots.add_parsable_certificates(found.certs).0 == 0 {
        return Err(Error::Failed(match ca_bundle {
            Some(path) => format!("no CA certificate can be read from {path:?}"),
            None => "no CA certificates; install ca-certificates or set SSL_CERT_FILE".into(),
        }));
    }
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let config = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| Error::Failed(describe(&error)))?;
    Ok(config.with_root_certificates(roots).with_no_client_auth())
}

/// Accepts an endpoint as people write it, and returns it with no `/` at the end.
pub fn endpoint(text: &str) -> Result<String> {
    let text = text.trim();
    let url = text
        .parse::<Uri>()
        .ok()
        .filter(|_| !text.contains(['@', '?', '#']));
    let parts = url.as_ref().and_then(|url| {
        let scheme = url
            .scheme_str()
            .filter(|s| matches!(*s, "http" | "https"))?;
        let authority = url.authority().filter(|a| !a.host().is_empty())?;
        // A signature covers the host as it is sent: in lower case, without a default port.
        let host = authority.host().to_ascii_lowercase();
        let port = match (scheme, authority.port_u16()) {
            (_, None) if authority.as_str() != authority.host() => return None,
            (_, None) | ("http", Some(80)) | ("https", Some(443)) => String::new(),
            (_, Some(port)) => format!(":{port}"),
        };
        Some(format!(
            "{scheme}://{host}{port}{}",
            url.path().trim_end_matches('/')
        ))
    });
    // The text is not repeated: it may hold a password or a token.
    parts.ok_or_else(|| {
        Error::Failed(
            "the endpoint must be http://HOST[:PORT] or https://HOST[:PORT], with no user or query"
                .into(),
        )
    })
}

/// Whether the host in `url` has an address, if that is known within `patience`.
pub async fn resolves(url: &str, patience: Duration) -> Option<bool> {
    let host = url.parse::<Uri>().ok()?.host()?.parse().ok()?;
    let lookup = tower_service::Service::call(&mut Resolver::default(), host);
    Some(tokio::time::timeout(patience, lookup).await.ok()?.is_ok())
}

pub fn unavailable(error: &dyn std::error::Error) -> Error {
    Error::Unavailable(describe(error))
}

/// An error and its causes, on one line.
pub fn describe(error: &dyn std::error::Error) -> String {
    let mut line = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    line.replace(char::is_control, " ")
}

/// Looks a host up once for a burst of connections, and spreads them over its addresses.
#[derive(Clone, Default)]
struct Resolver(Arc<Mutex<HashMap<Name, Resolved>>>);

struct Resolved {
    at: Instant,
    addresses: std::result::Result<Vec<SocketAddr>, String>,
}

impl tower_service::Service<Name> for Resolver {
    type Response = std::vec::IntoIter<SocketAddr>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, host: Name) -> Self::Future {
        let known = self.0.clone();
        Box::pin(async move {
            let mut known = known.lock().await;
            known.retain(|_, resolved| resolved.at.elapsed() < ADDRESS_LIFETIME);
            if !known.contains_key(&host) {
                // Every name under `localhost` is the loopback (RFC 6761), which not every C library
                // knows. A bucket in the host name of a local endpoint makes such a name.
                let is_local = host.as_str().ends_with(".localhost");
                let name = if is_local { "localhost" } else { host.as_str() };
                let found = tokio::net::lookup_host((name, 0)).await;
                let addresses = found
                    .map(Vec::from_iter)
                    .map_err(|error| format!("{host}: {error}"));
                let at = Instant::now();
                known.insert(host.clone(), Resolved { at, addresses });
            }
            let mut addresses = known[&host].addresses.clone().map_err(io::Error::other)?;
            // The first address says which family the system prefers.
            let prefers_v4 = addresses.first().is_some_and(SocketAddr::is_ipv4);
            fastrand::shuffle(&mut addresses);
            addresses.sort_by_key(|address| address.is_ipv4() != prefers_v4);
            Ok(addresses.into_iter())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_is_normalised_or_refused() {
        assert_eq!(endpoint(" HTTPS://Store:443/ ").unwrap(), "https://store");
        assert_eq!(
            endpoint("http://[::1]:9000/s3/").unwrap(),
            "http://[::1]:9000/s3"
        );
        for bad in [
            "",
            "store:9000",
            "ftp://store",
            "http://",
            "http://a:99999",
            "http://me:secret@a",
            "http://a?secret",
        ] {
            assert!(!endpoint(bad).unwrap_err().to_string().contains("secret"));
        }
    }
}
