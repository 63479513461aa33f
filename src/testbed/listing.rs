//! S3's answers to a GET of the bucket: ListObjects, ListObjectsV2, ListObjectVersions, and the
//! bucket's location and versioning.

use super::BUCKET;
use super::server::Request;
use super::store::{Object, Query, Row, Store};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use std::fmt::{Display, Write};

pub(super) const PROLOG: &str = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n";
const NAMESPACE: &str = "http://s3.amazonaws.com/doc/2006-03-01/";
const MAX_KEYS: usize = 1000;
/// With `encoding-type=url`, S3 writes a space as `+` and leaves these alone.
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b' ')
    .remove(b'/')
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'*');

pub(super) fn render(store: &Store, request: &Request, etags: bool) -> String {
    let has = |name| request.parameter(name).is_some();
    let url_encoded = request.parameter("encoding-type") == Some("url");
    let mut xml = Xml {
        text: String::new(),
        url_encoded,
        etags,
        versioning: store.versioning,
    };
    let root = if has("location") {
        "LocationConstraint"
    } else if has("versioning") {
        if store.versioning {
            xml.field("Status", "Enabled");
        }
        "VersioningConfiguration"
    } else if has("versions") {
        xml.page(store, request, Api::Versions);
        "ListVersionsResult"
    } else {
        xml.page(
            store,
            request,
            if has("list-type") { Api::V2 } else { Api::V1 },
        );
        "ListBucketResult"
    };
    format!(
        "{PROLOG}<{root} xmlns=\"{NAMESPACE}\">{}</{root}>",
        xml.text
    )
}

#[derive(Clone, Copy, PartialEq)]
enum Api {
    V1,
    V2,
    Versions,
}

struct Xml {
    text: String,
    url_encoded: bool,
    etags: bool,
    versioning: bool,
}

impl Xml {
    fn page(&mut self, store: &Store, request: &Request, api: Api) {
        let text = |name| request.parameter(name).unwrap_or_default();
        let token = percent_decode_str(text("continuation-token")).decode_utf8_lossy();
        let query = Query {
            prefix: text("prefix"),
            delimiter: text("delimiter"),
            after: match api {
                Api::V1 => text("marker"),
                Api::V2 => token.strip_prefix("after:").unwrap_or(text("start-after")),
                Api::Versions => text("key-marker"),
            },
            limit: text("max-keys").parse().unwrap_or(MAX_KEYS).min(MAX_KEYS),
            all_versions: api == Api::Versions,
            after_version: request.parameter("version-id-marker"),
        };
        let (rows, more) = store.list(&query);
        self.field("Name", BUCKET);
        self.key("Prefix", query.prefix);
        if !query.delimiter.is_empty() {
            self.key("Delimiter", query.delimiter);
        }
        if self.url_encoded {
            self.field("EncodingType", "url");
        }
        if api == Api::V2 {
            self.field("KeyCount", rows.len());
        }
        self.field("MaxKeys", query.limit);
        self.field("IsTruncated", more);
        if let Some(last) = rows.last().filter(|_| more) {
            self.next_page(last, api);
        }
        for row in &rows {
            if let Row::Object {
                key,
                object,
                latest,
            } = row
            {
                self.object(key, object, (api == Api::Versions).then_some(*latest));
            }
        }
        for row in &rows {
            if let Row::Prefix(prefix) = row {
                self.element("CommonPrefixes", |xml| xml.key("Prefix", prefix));
            }
        }
    }

    fn next_page(&mut self, last: &Row, api: Api) {
        match api {
            Api::V1 => self.key("NextMarker", last.name()),
            Api::V2 => {
                let name = utf8_percent_encode(last.name(), NON_ALPHANUMERIC);
                self.field("NextContinuationToken", format_args!("after:{name}"));
            }
            Api::Versions => {
                self.key("NextKeyMarker", last.name());
                if let Row::Object { object, .. } = last {
                    self.version("NextVersionIdMarker", object);
                }
            }
        }
    }

    /// `latest` is given in a listing of versions.
    fn object(&mut self, key: &str, object: &Object, latest: Option<bool>) {
        let tag = match (latest, &object.content) {
            (None, _) => "Contents",
            (_, Some(_)) => "Version",
            (_, None) => "DeleteMarker",
        };
        self.element(tag, |xml| {
            xml.key("Key", key);
            if let Some(latest) = latest {
                xml.version("VersionId", object);
                xml.field("IsLatest", latest);
            }
            // S3 keeps whole seconds, and writes them with three zeros.
            let time = humantime::format_rfc3339_seconds(object.modified).to_string();
            xml.field(
                "LastModified",
                format_args!("{}.000Z", time.trim_end_matches('Z')),
            );
            if object.content.is_some() {
                if xml.etags {
                    xml.field("ETag", format_args!("&quot;{}&quot;", object.etag()));
                }
                xml.field("Size", object.size());
                xml.field("StorageClass", "STANDARD");
            }
        });
    }

    fn version(&mut self, tag: &str, object: &Object) {
        self.field(
            tag,
            if self.versioning {
                object.version_id()
            } else {
                "null".into()
            },
        );
    }

    fn key(&mut self, tag: &str, key: &str) {
        if self.url_encoded {
            self.field(
                tag,
                utf8_percent_encode(key, ENCODED)
                    .to_string()
                    .replace(' ', "+"),
            );
        } else {
            self.field(tag, quick_xml::escape::escape(key));
        }
    }

    fn field(&mut self, tag: &str, value: impl Display) {
        self.element(tag, |xml| {
            write!(xml.text, "{value}").expect("a String takes every write")
        });
    }

    fn element(&mut self, tag: &str, inside: impl FnOnce(&mut Self)) {
        self.text.extend(["<", tag, ">"]);
        inside(self);
        self.text.extend(["</", tag, ">"]);
    }
}
