//! The parsers of bytes that servers send.

use aicache::source::parsers::{AZURE, GCS, Refusal, S3, mode_suffices, parse_listing};
use http::{HeaderMap, HeaderValue, StatusCode};

/// The input as a document, which may not pass for a listing once it is cut, and then as a key,
/// which has to come back from a listing byte for byte.
pub fn listing(input: &[u8]) {
    for dialect in [&S3, &GCS, &AZURE] {
        for form in dialect.list {
            let parse = |document| parse_listing(document, dialect, form.paging, None);
            if let (Ok(whole), Ok(half)) = (parse(input), parse(&input[..input.len() / 2])) {
                assert_eq!(half.objects.len(), whole.objects.len());
                assert_eq!(half.token, whole.token);
            }
        }
    }
    let key: String = form_urlencoded::byte_serialize(input).collect();
    let document = format!(
        "<ListBucketResult><Contents><Key>{key}</Key><Size>1</Size></Contents>\
         <EncodingType>url</EncodingType></ListBucketResult>"
    );
    let page = parse_listing(document.as_bytes(), &S3, S3.list[0].paging, None).unwrap();
    assert_eq!(page.objects[0].key, input);
}

/// Whatever the body and the headers hold, the error is one short line, and a region can be part of
/// a host name.
pub fn refusal(input: &[u8]) {
    let names = ["x-amzn-errortype", "x-amz-bucket-region", "date"];
    let values = input.split(|&byte| byte == b'\n').skip(1);
    let headers = names.into_iter().zip(values).filter_map(|(name, value)| {
        Some((name.parse().ok()?, HeaderValue::from_bytes(value).ok()?))
    });
    let headers: HeaderMap = headers.collect();
    for status in [301, 400, 403, 404, 503] {
        let refusal = Refusal::new(StatusCode::from_u16(status).unwrap(), &headers, input);
        let message = refusal.error("").to_string();
        assert!(message.len() < 256 && !message.contains(char::is_control));
        let region = refusal.region.unwrap_or_default();
        assert!(region.is_ascii() && !region.contains(['.', '/', '@', ':']));
    }
}

/// An ACL that suffices for a mode suffices for each narrower one, and a part of an ACL never gets
/// another verdict than the whole.
pub fn nfs4_acl(input: &[u8]) {
    for mode in [0o755, 0o750, 0o644, 0o640, 0o604, 0o711, 0o600] {
        let verdict = mode_suffices(input, mode);
        if verdict == Some(true) {
            for narrower in [0o770, 0o707, 0o666, 0o711] {
                assert_eq!(mode_suffices(input, mode & narrower), Some(true));
            }
        }
        let of_half = mode_suffices(&input[..input.len() / 2], mode);
        assert!(of_half.is_none() || of_half == verdict);
    }
}
