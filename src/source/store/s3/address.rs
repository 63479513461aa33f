//! Where requests for a bucket go and what they are signed for, by the AWS SDK's endpoint rules.

use super::settings::{Settings, is_amazons};
use crate::source::{Error, Result, location::is_arn, store::http::describe};
use aws_sdk_s3::config::endpoint::{DefaultResolver, Params, ResolveEndpoint};
use futures_util::FutureExt;

#[derive(Clone, PartialEq)]
pub struct Address {
    /// With no `/` at the end.
    pub url: String,
    pub signing_name: String,
    pub signing_region: String,
    pub is_directory_bucket: bool,
}

impl Address {
    pub fn resolve(bucket: &str, settings: &Settings) -> Result<Self> {
        let refuse = |why: &str| Error::Failed(format!("cannot address the bucket: {why}"));
        let endpoint = settings.endpoint.as_deref();
        // Most other stores know only the path style, and an access point has none.
        let path_style = settings.path_style.unwrap_or(endpoint.is_some()) && !is_arn(bucket);
        // These choose among Amazon's endpoints, so one that is given wins over them.
        let variant = |is_wanted: bool| is_wanted && endpoint.is_none();
        // At a given endpoint the region is only signed, and may be a name that the rules refuse.
        let is_only_signed = endpoint.is_some() && !is_arn(bucket);
        let region = settings.region.as_ref();
        let params = Params::builder()
            .bucket(bucket)
            .region(if is_only_signed { "any" } else { region })
            .set_endpoint(settings.endpoint.clone())
            .force_path_style(path_style)
            .use_fips(variant(settings.fips))
            .use_dual_stack(variant(settings.dual_stack))
            .accelerate(variant(settings.accelerate))
            .disable_s3_express_session_auth(true)
            .build()
            .map_err(|error| refuse(&describe(&error)))?;
        let resolver = DefaultResolver::new();
        let resolved = ResolveEndpoint::resolve_endpoint(&resolver, &params)
            .now_or_never()
            .ok_or_else(|| refuse("the endpoint rules gave no answer"))?
            .map_err(|error| refuse(&describe(&*error)))?;
        let scheme = resolved
            .auth_schemes()
            .iter()
            .find(|it| it.name() == "sigv4");
        let scheme = scheme.ok_or_else(|| {
            refuse("Multi-Region Access Points are not supported; name one of its buckets")
        })?;
        let signing = |name| scheme.get(name).and_then(|value| value.as_string());
        let signing_name = signing("signingName").unwrap_or("s3");
        let is_directory_bucket = signing_name == "s3express";
        Ok(Self {
            url: match endpoint {
                // The rules put a directory bucket in the host name, whatever the store.
                Some(endpoint) if is_directory_bucket && path_style && !is_amazons(endpoint) => {
                    format!("{endpoint}/{bucket}")
                }
                _ => resolved.url().trim_end_matches('/').into(),
            },
            signing_name: signing_name.into(),
            signing_region: signing("signingRegion")
                .filter(|_| !is_only_signed)
                .unwrap_or(region)
                .into(),
            is_directory_bucket,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use aws_config::Region;

    fn resolve(bucket: &str, change: fn(&mut Settings)) -> Result<Address> {
        let mut settings = Settings {
            region: Region::new("us-east-1"),
            endpoint: None,
            path_style: None,
            fips: false,
            dual_stack: false,
            accelerate: false,
            ca_bundle: None,
        };
        change(&mut settings);
        Address::resolve(bucket, &settings)
    }

    #[test]
    fn amazons_endpoint_follows_the_bucket_and_the_profile() {
        let host = |bucket, change| resolve(bucket, change).unwrap().url.replace("https://", "");
        assert_eq!(host("data", |_| {}), "data.s3.us-east-1.amazonaws.com");
        assert_eq!(
            host("my.data", |_| {}),
            "s3.us-east-1.amazonaws.com/my.data"
        );
        assert_eq!(
            host("Old_Data", |_| {}),
            "s3.us-east-1.amazonaws.com/Old_Data"
        );
        assert_eq!(
            host("data", |it| it.path_style = Some(true)),
            "s3.us-east-1.amazonaws.com/data"
        );
        assert_eq!(
            host("data", |it| it.fips = true),
            "data.s3-fips.us-east-1.amazonaws.com"
        );
        assert_eq!(
            host("data", |it| it.dual_stack = true),
            "data.s3.dualstack.us-east-1.amazonaws.com"
        );
        assert_eq!(
            host("data", |it| it.accelerate = true),
            "data.s3-accelerate.amazonaws.com"
        );
        assert_eq!(
            host("data", |it| it.region = Region::new("cn-north-1")),
            "data.s3.cn-north-1.amazonaws.com.cn"
        );
        assert_eq!(
            host("b--use1-az4--x-s3", |_| {}),
            "b--use1-az4--x-s3.s3express-use1-az4.us-east-1.amazonaws.com"
        );
    }

    #[test]
    fn an_endpoint_that_is_given_wins_and_takes_any_bucket_in_its_path() {
        for bucket in ["data", "b", "Old_Data", "b--use1-az4--x-s3"] {
            let address = resolve(bucket, |it| {
                (it.endpoint, it.region) =
                    (Some("http://store:9000/s3".into()), Region::new("my_site"));
                (it.fips, it.dual_stack, it.accelerate) = (true, true, true);
            });
            let address = address.unwrap();
            assert_eq!(address.url, format!("http://store:9000/s3/{bucket}"));
            assert_eq!(address.signing_region, "my_site");
        }
    }

    #[test]
    fn an_access_point_is_signed_for_its_own_region() {
        let address = resolve("arn:aws:s3:eu-west-1:123456789012:accesspoint/lab", |_| {}).unwrap();
        assert_eq!(
            address.url,
            "https://lab-123456789012.s3-accesspoint.eu-west-1.amazonaws.com"
        );
        assert_eq!(address.signing_region, "eu-west-1");
        let global = resolve("arn:aws:s3::123456789012:accesspoint/abc.mrap", |_| {});
        assert!(global.err().unwrap().to_string().contains("Multi-Region"));
    }
}
