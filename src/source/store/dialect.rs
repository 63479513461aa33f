//! The words in which the clouds' otherwise similar interfaces differ.

pub struct Dialect {
    /// The query that lists objects, and the one that lists their old versions too.
    pub list: &'static [(&'static str, &'static str)],
    pub list_versions: &'static [(&'static str, &'static str)],
    /// The names of query parameters.
    pub page_size: &'static str,
    pub token: &'static str,
    pub version_id: &'static str,
    /// Present if listings are ordered and can start anywhere.
    pub start_after: Option<&'static str>,
    /// Whether a listing's prefix may end within a name.
    pub lists_one_key: bool,
}

pub const S3: Dialect = Dialect {
    list: &[("list-type", "2"), ("encoding-type", "url")],
    list_versions: &[("versions", ""), ("encoding-type", "url")],
    page_size: "max-keys",
    token: "continuation-token",
    version_id: "versionId",
    start_after: Some("start-after"),
    lists_one_key: true,
};

pub const S3_EXPRESS: Dialect = Dialect {
    start_after: None,
    lists_one_key: false,
    ..S3
};
