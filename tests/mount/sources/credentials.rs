//! Credentials, endpoints and regions come from the environment, so these tests run the binary.

use super::clouds::{Api, Mock};
use super::front::{Front, Reply};
use crate::harness::{Mount, fail, is_mounted, succeed, testbed_with, wait_until};
use crate::processes::isolated_shell;
use aicache::testbed::{Series, Testbed};
use std::{fs, process::Command};

fn profile(name: &str, key: &str) -> String {
    format!("[{name}]\r\naws_access_key_id = {key}\r\naws_secret_access_key = secret-of-{key}\r\n")
}

fn without_keys(command: &mut Command) -> &mut Command {
    command
        .env_remove("AWS_ACCESS_KEY_ID")
        .env_remove("AWS_SECRET_ACCESS_KEY")
}

/// Mounts with none of the user's Google or Azure settings, and `mock` as every metadata server.
fn confined_to(mock: &Mock, mount: &Mount) -> Command {
    let (mut command, host) = (mount.command(), &mock.endpoint["http://".len()..]);
    for (name, _) in std::env::vars() {
        if ["GOOGLE_", "AZURE_", "SERVICE_ACCOUNT"]
            .iter()
            .any(|start| name.starts_with(start))
        {
            command.env_remove(name);
        }
    }
    command.env("HOME", mount.scratch.path());
    command.envs([("GCE_METADATA_HOST", host), ("GCE_METADATA_IP", host)]);
    command.env("IDENTITY_ENDPOINT", format!("{}/token", mock.endpoint));
    command
}

#[test]
fn a_read_waits_for_rotated_credentials_and_none_is_kept_anywhere() {
    let series = Series::new(2, 1000);
    let testbed = testbed_with(&series);
    for key in ["OLDKEY", "NEWKEY"] {
        testbed.issue_key(key, &format!("secret-of-{key}"));
    }
    testbed.require_access_key("OLDKEY");
    let mount = Mount::prepare_s3(&testbed, "", &[]);
    let file = mount.scratch_file("credentials", profile("default", "OLDKEY"));
    succeed(
        without_keys(&mut mount.command())
            .env("AWS_SHARED_CREDENTIALS_FILE", &file)
            .env("RUST_LOG", "trace"),
    );
    mount.read_samples(&series, &[0], 1);

    testbed.require_access_key("NEWKEY");
    std::thread::scope(|scope| {
        scope.spawn(|| mount.read_samples(&series, &[1], 1));
        wait_until("the old key is refused", || {
            mount.stat("/source/retries") > 0
        });
        fs::write(&file, profile("default", "NEWKEY")).unwrap();
    });
    let mut kept = mount.stats().to_string().into_bytes();
    mount.umount();
    for entry in fs::read_dir(&mount.cache_dir).unwrap() {
        kept.extend(fs::read(entry.unwrap().path()).unwrap());
    }
    for key in ["OLDKEY", "NEWKEY"] {
        assert!(memchr::memmem::find(&kept, key.as_bytes()).is_none());
    }
}

#[test]
fn a_named_profile_wins_over_the_environment_and_gives_the_endpoint() {
    let series = Series::new(1, 1000);
    let testbed = testbed_with(&series);
    testbed.issue_key("LABKEY", "s");
    testbed.require_access_key("LABKEY");
    let mount = Mount::prepare("s3://data", &["--profile", "lab"]);
    let process = r#"echo '{"Version": 1, "AccessKeyId": "LABKEY", "SecretAccessKey": "s"}'"#;
    let config = format!(
        "[profile lab]\nendpoint_url = {}\ncredential_process = {process}\n",
        testbed.endpoint()
    );
    succeed(
        mount
            .command()
            .env("AWS_CONFIG_FILE", mount.scratch_file("config", config)),
    );
    mount.read_samples(&series, &[0], 1);
}

#[test]
fn the_endpoint_for_s3_wins_over_the_general_one_and_the_region_is_discovered() {
    let (mock, other) = (Mock::start(Api::Gcs), Testbed::start().unwrap());
    mock.write("file", Some(b"bytes"));
    mock.state.lock().region = Some("eu-north-1");
    let mount = Mount::prepare("s3://data", &[]);
    let endpoints = [
        ("AWS_ENDPOINT_URL_S3", &mock.endpoint),
        ("AWS_ENDPOINT_URL", &other.endpoint()),
    ];
    succeed(mount.command().envs(endpoints));
    assert_eq!(mount.read("file"), b"bytes");
    assert_eq!(other.counters().requests(), 0);
}

#[test]
fn bad_credentials_get_one_line_and_no_mount() {
    let testbed = Testbed::start().unwrap();
    testbed.require_access_key("OTHER");
    let mount = Mount::prepare_s3(&testbed, "", &[]);
    for (error, cause) in [
        (fail(&mut mount.command()), "credentials are wrong"),
        (
            fail(without_keys(&mut mount.command())),
            "no AWS credentials",
        ),
        (
            fail(mount.command().args(["--profile", "absent"])),
            "absent",
        ),
    ] {
        assert!(
            error.contains(cause) && error.lines().count() == 1,
            "{error}"
        );
        assert!(!is_mounted(&mount.root));
    }
}

#[test]
fn google_and_azure_take_tokens_from_the_metadata_server_and_renew_them() {
    for (api, source) in [(Api::Gcs, "gs://data"), (Api::Azure, "az://data")] {
        let mock = Mock::start(api);
        mock.write("a", Some(b"one"));
        mock.write("b", Some(b"two"));
        mock.state.lock().token = Some("first".into());
        let mount = Mount::prepare(source, &["--endpoint-url", &mock.endpoint]);
        succeed(&mut confined_to(&mock, &mount));
        assert_eq!(mount.read("a"), b"one");
        mock.state.lock().token = Some("second".into());
        assert_eq!(mount.read("b"), b"two");
    }
}

#[test]
fn a_wrong_or_unusable_secret_is_refused_in_one_line() {
    let testbed = Testbed::start().unwrap();
    let mount = Mount::prepare_s3(&testbed, "", &[]);
    for (name, value, cause) in [
        ("AWS_SECRET_ACCESS_KEY", "mistaken", "SignatureDoesNotMatch"),
        ("AWS_ACCESS_KEY_ID", "two\nlines", "cannot sign"),
        ("AICACHE_SSE_CUSTOMER_KEY", "mistaken", "32 bytes"),
    ] {
        let error = fail(mount.command().env(name, value));
        assert!(error.contains(cause) && !error.contains(value), "{error}");
        assert_eq!(error.lines().count(), 1, "{error}");
    }
}

#[test]
fn an_external_account_is_exchanged_for_a_token_and_exchanged_again_when_refused() {
    let mock = Mock::start(Api::Gcs);
    mock.write("a", Some(b"one"));
    mock.write("b", Some(b"two"));
    mock.state.lock().token = Some("for-first".into());
    let exchange = Front::start(|request| {
        let mut form = form_urlencoded::parse(&request.body);
        let (_, subject) = form.find(|(name, _)| name == "subject_token").unwrap();
        let token = serde_json::json!({
            "access_token": format!("for-{subject}"),
            "issued_token_type": "urn:ietf:params:oauth:token-type:access_token",
            "token_type": "Bearer",
            "expires_in": 3600,
        });
        Reply::new(200, token.to_string())
    });
    let mount = Mount::prepare("gs://data", &["--endpoint-url", &mock.endpoint]);
    let subject = mount.scratch_file("subject", "first");
    let account = serde_json::json!({
        "type": "external_account",
        "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p/providers/q",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": format!("{}/exchange", exchange.endpoint),
        "credential_source": { "file": subject },
    });
    let file = mount.scratch_file("account.json", account.to_string());
    succeed(confined_to(&mock, &mount).env("GOOGLE_APPLICATION_CREDENTIALS", file));
    assert_eq!(mount.read("a"), b"one");
    fs::write(&subject, "second").unwrap();
    mock.state.lock().token = Some("for-second".into());
    assert_eq!(mount.read("b"), b"two");
}

#[test]
fn google_bills_a_project_only_with_consent() {
    let mock = Mock::start(Api::Gcs);
    mock.write("a", Some(b"one"));
    mock.state.lock().token = Some("token".into());
    let front = Front::before(&mock.endpoint, |request, server| {
        match request.header("x-goog-user-project") {
            Some("lab") => request.send_to(server),
            _ => Reply::refusal(400, "UserProjectMissing"),
        }
    });
    let mount = Mount::prepare("gs://data", &["--endpoint-url", &front.endpoint]);
    let (command, project) = (|| confined_to(&mock, &mount), "GOOGLE_CLOUD_QUOTA_PROJECT");
    assert!(fail(command().env(project, "lab")).contains("--requester-pays"));
    assert!(fail(command().arg("--requester-pays")).contains(project));
    succeed(command().env(project, "lab").arg("--requester-pays"));
    assert_eq!(mount.read("a"), b"one");
}

#[test]
fn the_profile_is_found_without_home() {
    // The user database is replaced first, so that the home directory is not the real user's.
    const SCRIPT: &str = r#"
        echo "root:x:0:0::$PWD:/bin/sh" > passwd && mount --bind passwd /etc/passwd
        test "$(getent passwd 0 | cut -d: -f6)" = "$PWD"
        mkdir .aws && mv credentials .aws/
        unset HOME AWS_CONFIG_FILE AWS_SHARED_CREDENTIALS_FILE
        "$AICACHE" mount s3://data mount --endpoint-url "$0" --cache-dir cache \
            --cache-size 0 --ram-size 32MiB -- cat mount/file
    "#;
    let testbed = Testbed::start().unwrap();
    testbed.put("file", "the bytes");
    testbed.issue_key("HOMEKEY", "secret-of-HOMEKEY");
    testbed.require_access_key("HOMEKEY");
    let home = tempfile::tempdir().unwrap();
    fs::write(
        home.path().join("credentials"),
        profile("default", "HOMEKEY"),
    )
    .unwrap();
    let mut shell = isolated_shell(home.path(), SCRIPT);
    let output = succeed(without_keys(shell.arg(testbed.endpoint())));
    assert!(output.ends_with("the bytes"), "{output}");
}
