//! The words in which the clouds' otherwise similar interfaces differ.

pub struct Dialect {
    /// The ways to list objects, best first. A server may know only one of them.
    pub list: &'static [Form],
    /// The way to list old versions too, if that is needed to read one.
    pub list_versions: Option<Form>,
    /// The names of query parameters.
    pub page_size: &'static str,
    pub version_id: &'static str,
    /// Whether a listing's prefix has to end with `/`.
    pub lists_only_directories: bool,
    /// Whether some servers that speak it list no ETags.
    pub may_omit_etags: bool,
    /// Whether an object's version is its generation.
    pub generations: bool,
    /// The values of `Accept-Encoding` to try, in order, until an object comes as it is stored.
    pub encodings: &'static [&'static str],
}

/// One request for a listing.
pub struct Form {
    pub query: &'static [(&'static str, &'static str)],
    pub paging: Paging,
    /// The parameter that starts the listing after any key, if there is one.
    pub start_after: Option<&'static str>,
}

/// How a page leads to the next.
#[derive(Clone, Copy, PartialEq)]
pub enum Paging {
    ContinuationToken,
    /// A marker that only the server understands.
    OpaqueMarker,
    /// A marker that is the page's last key.
    KeyMarker,
}

impl Paging {
    pub fn parameter(self) -> &'static str {
        match self {
            Self::ContinuationToken => "continuation-token",
            Self::OpaqueMarker | Self::KeyMarker => "marker",
        }
    }
}

const V2: (&str, &str) = ("list-type", "2");
const URL_ENCODED: (&str, &str) = ("encoding-type", "url");

/// `ListObjectsV2`.
const fn by_token(query: &'static [(&'static str, &'static str)]) -> Form {
    Form {
        query,
        paging: Paging::ContinuationToken,
        start_after: Some("start-after"),
    }
}

/// `ListObjects`, which is all that some servers have.
const fn by_key(query: &'static [(&'static str, &'static str)]) -> Form {
    Form {
        query,
        paging: Paging::KeyMarker,
        start_after: Some("marker"),
    }
}

const fn by_marker(query: &'static [(&'static str, &'static str)]) -> Form {
    Form {
        query,
        paging: Paging::OpaqueMarker,
        start_after: None,
    }
}

pub const S3: Dialect = Dialect {
    list: &[
        by_token(&[V2, URL_ENCODED]),
        by_key(&[URL_ENCODED]),
        by_token(&[V2]),
        by_key(&[]),
    ],
    list_versions: Some(by_token(&[("versions", ""), URL_ENCODED])),
    page_size: "max-keys",
    version_id: "versionId",
    lists_only_directories: false,
    may_omit_etags: true,
    generations: false,
    encodings: &["identity", "gzip", "br, zstd"],
};

/// A directory bucket lists in no particular order, and keeps no versions.
pub const S3_EXPRESS: Dialect = Dialect {
    list: &[Form {
        start_after: None,
        ..by_token(&[V2, URL_ENCODED])
    }],
    list_versions: None,
    lists_only_directories: true,
    may_omit_etags: false,
    ..S3
};

/// Google's XML interface. Its names hold no line breaks, so XML carries them unencoded. It expands
/// an object that is stored as gzip unless gzip is accepted, and compresses none itself.
pub const GCS: Dialect = Dialect {
    list: &[by_token(&[V2])],
    list_versions: None,
    version_id: "generation",
    may_omit_etags: false,
    generations: true,
    encodings: &["gzip", "identity"],
    ..S3
};

pub const AZURE: Dialect = Dialect {
    list: &[by_marker(&[("restype", "container"), ("comp", "list")])],
    list_versions: Some(by_marker(&[
        ("restype", "container"),
        ("comp", "list"),
        ("include", "versions"),
    ])),
    page_size: "maxresults",
    version_id: "versionid",
    may_omit_etags: false,
    ..S3
};
