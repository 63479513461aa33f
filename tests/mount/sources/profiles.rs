//! The AWS files mean the same however they are saved, or the mount says what is wrong with them.

use super::front::{Front, Reply};
use crate::harness::{Mount, fail, succeed};
use aicache::testbed::Testbed;
use std::process::Command;

const ACCESS_KEY: &str = "FILEKEY";
const SECRET_KEY: &str = "hunter2";
const CONFIG: &str = "[default]\ns3 =\n  addressing_style = virtual\n";

type Edit = fn(&str) -> Vec<u8>;

/// A store that is read only with the style in the config file and the key in the other.
fn strict_store() -> (Testbed, Mount) {
    let testbed = Testbed::start().unwrap();
    testbed.put("file", "bytes");
    testbed.issue_key(ACCESS_KEY, SECRET_KEY);
    testbed.require_access_key(ACCESS_KEY);
    let front = Front::before(&testbed.endpoint(), |request, server| {
        match request.header("host").unwrap().starts_with("data.") {
            true => request.send_to(server),
            false => Reply::refusal(400, "InvalidRequest"),
        }
    });
    let mut mount = front.prepare(&[]);
    mount.set_flag(
        "--endpoint-url",
        &front.endpoint.replace("127.0.0.1", "localhost"),
    );
    (testbed, mount)
}

fn with_files(mount: &Mount, edit: Edit) -> Command {
    let keys = format!(
        "[default]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
    );
    let mut command = mount.command();
    command
        .env_remove("AWS_ACCESS_KEY_ID")
        .env_remove("AWS_SECRET_ACCESS_KEY")
        .env(
            "AWS_CONFIG_FILE",
            mount.scratch_file("config", edit(CONFIG)),
        )
        .env(
            "AWS_SHARED_CREDENTIALS_FILE",
            mount.scratch_file("credentials", edit(&keys)),
        );
    command
}

#[test]
fn a_file_as_people_save_it_means_what_a_clean_one_does() {
    let named: Edit = |text| {
        let text = text.replace("[default]\ns3", "[profile \"my lab\"]\ns3");
        text.replace("default", "my lab").into()
    };
    let cases: [(Edit, &[(&str, &str)]); 11] = [
        (
            |text| format!("\u{feff}{text}").replace('\n', "\r\n").into(),
            &[],
        ),
        (
            |text| {
                format!("\u{feff}{text}")
                    .encode_utf16()
                    .flat_map(u16::to_le_bytes)
                    .collect()
            },
            &[],
        ),
        (|text| text.replace('\n', "\n  ").into(), &[]),
        (|text| text.replace(" =", ":").into(), &[]),
        (
            |text| text.replace('\n', " # why\n  ; and how\n").into(),
            &[],
        ),
        (
            |text| {
                text.replace("addressing_", "Addressing_")
                    .replace("default", "DEFAULT")
                    .into()
            },
            &[],
        ),
        (
            |text| {
                text.replace("s3 =", "services = x\n[services x]\ns3 =")
                    .into()
            },
            &[],
        ),
        (|text| text.replace("s3 =\n  ", "").into(), &[]),
        (named, &[("AWS_PROFILE", "my lab")]),
        (named, &[("AWS_DEFAULT_PROFILE", "my lab")]),
        (
            |text| text.into(),
            &[("AWS_PROFILE", ""), ("AWS_CA_BUNDLE", "")],
        ),
    ];
    for (case, (edit, variables)) in cases.into_iter().enumerate() {
        println!("case {case}");
        let (_testbed, mount) = strict_store();
        succeed(with_files(&mount, edit).envs(variables.iter().copied()));
        assert_eq!(mount.read("file"), b"bytes");
    }
}

#[test]
fn a_line_that_cannot_be_understood_is_named_and_not_repeated() {
    let edits: [Edit; 2] = [
        |text| text.replace("aws_secret_access_key = ", "").into(),
        |text| text.replace("aws_secret", "export aws_secret").into(),
    ];
    for edit in edits {
        let (_testbed, mount) = strict_store();
        let error = fail(&mut with_files(&mount, edit));
        assert!(
            error.contains("/credentials on line 3") && !error.contains(SECRET_KEY),
            "{error}"
        );
    }
}
