//! Google's XML interface and Azure's Blob interface, as their documentation describes them.
//! Signatures are not checked; `scripts/stores` does that against Azurite.

use bytes::Bytes;
use http::{Request, Response, response::Builder};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use parking_lot::Mutex;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use quick_xml::escape::escape;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

const MODIFIED: &str = "Tue, 02 Jan 2024 03:04:05 GMT";
/// Small, so that every listing of any size has several pages.
const PAGE: usize = 300;

#[derive(Clone, Copy, PartialEq)]
pub enum Api {
    Gcs,
    Azure,
}

#[derive(Default)]
pub struct State {
    /// Each key's generations, oldest first. A deletion has no bytes.
    objects: BTreeMap<String, Vec<(u64, Option<Bytes>)>>,
    writes: u64,
    pub keeps_versions: bool,
    /// The token that is required, and that the metadata server gives out.
    pub token: Option<String>,
    /// The region that an S3 client must sign for.
    pub region: Option<&'static str>,
}

pub struct Mock {
    pub endpoint: String,
    pub state: Arc<Mutex<State>>,
    _runtime: Runtime,
}

/// Can be dropped inside another runtime.
struct Runtime(Option<tokio::runtime::Runtime>);

impl Drop for Runtime {
    fn drop(&mut self) {
        self.0.take().unwrap().shutdown_background();
    }
}

impl Mock {
    pub fn start(api: Api) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State::default()));
        let served = state.clone();
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).enable_all().build().unwrap();
        runtime.spawn(async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let Ok((socket, _)) = listener.accept().await {
                let state = served.clone();
                let service = service_fn(move |request| {
                    std::future::ready(state.lock().answer(api, &request))
                });
                let socket = hyper_util::rt::TokioIo::new(socket);
                tokio::spawn(http1::Builder::new().serve_connection(socket, service));
            }
        });
        Self {
            endpoint,
            state,
            _runtime: Runtime(Some(runtime)),
        }
    }

    pub fn write(&self, key: &str, bytes: Option<&[u8]>) {
        let mut state = self.state.lock();
        state.writes += 1;
        let (generation, keeps) = (1_700_000_000_000_000 + state.writes, state.keeps_versions);
        let versions = state.objects.entry(key.into()).or_default();
        versions.retain(|_| keeps);
        versions.push((generation, bytes.map(Bytes::copy_from_slice)));
    }
}

type Answer = http::Result<Response<Full<Bytes>>>;
type Query = HashMap<String, String>;

fn refuse(status: u16, code: &str) -> Answer {
    let body = format!("<Error><Code>{code}</Code></Error>");
    Builder::new().status(status).body(body.into())
}

impl State {
    fn answer(&self, api: Api, request: &Request<Incoming>) -> Answer {
        let header = |name| {
            request
                .headers()
                .get(name)
                .map(|value| value.to_str().unwrap())
        };
        let path = percent_decode_str(&request.uri().path()[1..])
            .decode_utf8()
            .unwrap();
        let query = request.uri().query().unwrap_or_default();
        let query: Query = form_urlencoded::parse(query.as_bytes())
            .into_owned()
            .collect();
        if let Some(token) = &self.token {
            if path.ends_with("token") {
                let body = format!(
                    r#"{{"access_token":"{token}","expires_in":3600,"expires_on":"4102444800"}}"#
                );
                return Builder::new().body(body.into());
            }
            if header("authorization") != Some(&format!("Bearer {token}")) {
                return refuse(401, "AuthenticationRequired");
            }
        }
        if let Some(region) = self.region
            && !header("authorization").is_some_and(|it| it.contains(&format!("/{region}/s3/")))
        {
            return Builder::new()
                .status(301)
                .header("x-amz-bucket-region", region)
                .body("".into());
        }
        if api == Api::Azure && header("x-ms-version").is_none() {
            return refuse(400, "MissingRequiredHeader");
        }
        let key = match (path.split_once('/').unwrap_or((&path, "")), api) {
            (("data", ""), _) => return Builder::new().body(self.list(api, &query).into()),
            (("data", key), _) => key,
            (_, Api::Gcs) => return refuse(404, "NoSuchBucket"),
            (_, Api::Azure) => return refuse(404, "ContainerNotFound"),
        };
        let id = query.get(if api == Api::Gcs {
            "generation"
        } else {
            "versionid"
        });
        let versions = self.objects.get(key).into_iter().flatten();
        let mut versions = versions.filter(|(at, _)| id.is_none_or(|id| *id == at.to_string()));
        let Some((generation, Some(bytes))) = versions.next_back() else {
            return refuse(404, "NoSuchKey");
        };
        let mut response = Builder::new().header("last-modified", MODIFIED);
        if api == Api::Gcs {
            // A constant ETag shows that the generation is what gets checked.
            response = response
                .header("etag", "\"same\"")
                .header("x-goog-generation", *generation);
        } else {
            let etag = format!("\"{generation:#X}\"");
            if header("if-match").is_some_and(|wanted| wanted != etag) {
                return refuse(412, "ConditionNotMet");
            }
            response = response.header("etag", etag);
        }
        let mut body = bytes.clone();
        if let Some(range) = header("range") {
            let (first, last) = range["bytes=".len()..].split_once('-').unwrap();
            body = bytes.slice(first.parse::<usize>().unwrap()..=last.parse().unwrap());
            let range = format!("bytes {first}-{last}/{}", bytes.len());
            response = response.status(206).header("content-range", range);
        }
        response
            .header("content-length", body.len())
            .body(body.into())
    }

    fn list(&self, api: Api, query: &Query) -> String {
        let text = |names: &[&str]| {
            names
                .iter()
                .find_map(|name| query.get(*name))
                .map_or("", |text| text)
        };
        let prefix = text(&["prefix"]);
        let after = text(&["continuation-token", "marker", "start-after"]);
        let limit = text(&["max-keys", "maxresults"]).parse().unwrap_or(PAGE);
        let versions_wanted = if text(&["include"]) == "versions" {
            usize::MAX
        } else {
            1
        };
        let mut rows = BTreeMap::<&str, String>::new();
        for (key, versions) in self.objects.range(prefix.to_owned()..) {
            let Some(rest) = key.strip_prefix(prefix).filter(|_| rows.len() <= limit) else {
                break;
            };
            let common = rest.find('/').map(|slash| &key[..=prefix.len() + slash]);
            for (generation, bytes) in versions.iter().rev().take(versions_wanted) {
                match (bytes, common) {
                    (Some(_), Some(name)) if name > after => {
                        drop(rows.insert(name, common_prefix(api, name)))
                    }
                    (Some(bytes), None) if key.as_str() > after => {
                        *rows.entry(key).or_default() +=
                            &object(api, key, *generation, bytes.len());
                    }
                    _ => {}
                }
            }
        }
        let more = rows.len() > limit;
        let token = rows
            .keys()
            .nth(limit - 1)
            .filter(|_| more)
            .map_or("".into(), |name| escape(*name));
        let rows: String = rows.values().take(limit).map(String::as_str).collect();
        match api {
            Api::Gcs => format!(
                "<?xml version='1.0' encoding='UTF-8'?><ListBucketResult><Name>data</Name>\
                 <NextContinuationToken>{token}</NextContinuationToken>\
                 <IsTruncated>{more}</IsTruncated>{rows}</ListBucketResult>"
            ),
            Api::Azure => format!(
                "\u{feff}<?xml version=\"1.0\" encoding=\"utf-8\"?><EnumerationResults ContainerName=\"data\">\
                 <Blobs>{rows}</Blobs><NextMarker>{token}</NextMarker></EnumerationResults>"
            ),
        }
    }
}

fn blob_name(key: &str) -> String {
    match key.contains(char::is_control) {
        true => format!(
            "<Name Encoded=\"true\">{}</Name>",
            utf8_percent_encode(key, NON_ALPHANUMERIC)
        ),
        false => format!("<Name>{}</Name>", escape(key)),
    }
}

fn common_prefix(api: Api, name: &str) -> String {
    match api {
        Api::Gcs => format!(
            "<CommonPrefixes><Prefix>{}</Prefix></CommonPrefixes>",
            escape(name)
        ),
        Api::Azure => format!("<BlobPrefix>{}</BlobPrefix>", blob_name(name)),
    }
}

fn object(api: Api, key: &str, generation: u64, size: usize) -> String {
    match api {
        Api::Gcs => format!(
            "<Contents><Key>{}</Key><Generation>{generation}</Generation><MetaGeneration>1</MetaGeneration>\
             <LastModified>2024-01-02T03:04:05.678Z</LastModified><ETag>\"same\"</ETag><Size>{size}</Size></Contents>",
            escape(key)
        ),
        Api::Azure => format!(
            "<Blob>{}<VersionId>{generation}</VersionId><Properties><Last-Modified>{MODIFIED}</Last-Modified>\
             <Etag>{generation:#X}</Etag><Content-Length>{size}</Content-Length><Content-MD5/></Properties></Blob>",
            blob_name(key)
        ),
    }
}
