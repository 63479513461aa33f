//! A supervisor outlives upgrades, so a serving process must work under one of any release.

use crate::harness::aicache;
use crate::lifecycle::small_dataset;
use crate::processes::{Rescue, Task, within};
use crate::shutdown::STOP_LIMIT;
use aicache::daemon::{kernel, shared_memory};
use aicache::fuse::session::Connection;
use nix::sys::socket::{
    AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, sendmsg, socketpair,
};
use std::fs::{self, File};
use std::io::{IoSlice, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;

/// The supervisor's end of the link, which knows nothing of today's types.
struct Link(UnixStream);

impl Link {
    fn hear(&mut self) -> String {
        let mut message = [0; 4096];
        let length = self.0.read(&mut message).unwrap();
        String::from_utf8_lossy(&message[..length]).into()
    }

    fn ask(&mut self, order: &str, descriptors: &[RawFd]) -> String {
        let (text, rights) = (
            IoSlice::new(order.as_bytes()),
            ControlMessage::ScmRights(descriptors),
        );
        sendmsg::<()>(
            self.0.as_raw_fd(),
            &[text],
            &[rights],
            MsgFlags::empty(),
            None,
        )
        .unwrap();
        self.hear()
    }
}

/// The flags, messages and descriptors here are those of 0.1.0, and must never be edited.
#[test]
fn a_serving_process_obeys_a_supervisor_of_the_first_release() {
    let (source, mount) = small_dataset();
    let written = mount.scratch.path().join("overlay");
    fs::create_dir_all(written.join(aicache::vfs::overlay::MARKER)).unwrap();
    fs::create_dir(&mount.cache_dir).unwrap();
    let metrics = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = metrics.local_addr().unwrap();
    let flags = SockFlag::SOCK_CLOEXEC;
    let (ours, theirs) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags).unwrap();
    let mut command = aicache();
    command.args(["serve", "--ram-size=16777216B", "--cache-size=16777216B"]);
    command.arg(format!("--cache-dir={}", mount.cache_dir.display()));
    command.arg(format!("--overlay={}", written.display()));
    command.args([&format!("--metrics={address}"), "--"]);
    let mut server = Task::spawn(command.arg(source.path()).arg(&mount.root).stdin(theirs));
    let mut link = Link(ours.into());
    link.0.set_read_timeout(Some(6 * STOP_LIMIT)).unwrap();

    assert!(link.hear().starts_with(r#"{"Started":{"version":""#));
    assert_eq!(link.ask(r#"{"Reach":{"check":true}}"#, &[]), r#""Done""#);
    let [catalog, plans, table, journal] = ["a"; 4].map(|name| shared_memory(name).unwrap());
    let [cache, marks, overlay] =
        [&mount.cache_dir, &mount.root, &written].map(|it| File::open(it).unwrap());
    let files = [&catalog, &plans, &cache, &marks, &overlay, &table].map(File::as_raw_fd);
    let descriptors = [&files[..], &[metrics.as_raw_fd()]].concat();
    assert_eq!(link.ask(r#""Open""#, &descriptors), r#""Done""#);
    let len = |file: &File| file.metadata().unwrap().len();
    assert!(len(&catalog) > 1 << 20 && len(&plans) < 4096 && len(&table) > 0);

    let device = kernel::attach("source", &mount.root, false, true).unwrap();
    let _rescue = Rescue::of(&mount.root);
    let Connection {
        device,
        journal,
        init,
    } = Connection::accept(device, journal).unwrap();
    let serve = format!(r#"{{"Serve":{{"init":{init:?},"first":true}}}}"#);
    assert_eq!(
        link.ask(&serve, &[device.as_raw_fd(), journal.as_raw_fd()]),
        r#""Done""#
    );
    assert_eq!(mount.read("a"), b"sample");
    fs::write(mount.path("new"), "written").unwrap();
    assert_eq!(fs::read(written.join("new")).unwrap(), b"written");
    let (mut scraper, mut status) = (TcpStream::connect(address).unwrap(), [0; 12]);
    scraper
        .write_all(b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n")
        .unwrap();
    scraper.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");

    assert_eq!(link.ask(r#""Ping""#, &[]), r#""Alive""#);
    assert_eq!(link.ask(r#""Close""#, &[]), r#""Closing""#);
    within(STOP_LIMIT, "it has exited", || server.status().is_some());
    assert!(server.has_succeeded());
}
