//! The words in which the clouds' otherwise similar interfaces differ.

pub struct Dialect {
    /// The query that lists objects, and the one that lists their old versions too, if that is needed.
    pub list: &'static [(&'static str, &'static str)],
    pub list_versions: &'static [(&'static str, &'static str)],
    /// The names of query parameters.
    pub page_size: &'static str,
    pub token: &'static str,
    pub version_id: &'static str,
    /// Present if listings are ordered and can start anywhere.
    pub start_after: Option<&'static str>,
    /// Whether some servers that speak it list no ETags.
    pub may_omit_etags: bool,
    /// Whether an object's version is its generation.
    pub generations: bool,
}

pub const S3: Dialect = Dialect {
    list: &[("list-type", "2"), ("encoding-type", "url")],
    list_versions: &[("versions", ""), ("encoding-type", "url")],
    page_size: "max-keys",
    token: "continuation-token",
    version_id: "versionId",
    start_after: Some("start-after"),
    may_omit_etags: true,
    generations: false,
};

pub const S3_EXPRESS: Dialect = Dialect {
    start_after: None,
    may_omit_etags: false,
    ..S3
};

/// Google's XML interface. Its names hold no line breaks, so XML carries them unencoded.
pub const GCS: Dialect = Dialect {
    list: &[("list-type", "2")],
    list_versions: &[],
    version_id: "generation",
    may_omit_etags: false,
    generations: true,
    ..S3
};

pub const AZURE: Dialect = Dialect {
    list: &[("restype", "container"), ("comp", "list")],
    list_versions: &[
        ("restype", "container"),
        ("comp", "list"),
        ("include", "versions"),
    ],
    page_size: "maxresults",
    token: "marker",
    version_id: "versionid",
    start_after: None,
    may_omit_etags: false,
    generations: false,
};
