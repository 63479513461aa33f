//! Every read through the mount, by several users, against the same read at the source.
//!
//! The only difference allowed is content that the user could have read within the lifetime.

use crate::harness::{Mount, succeed, wait_until};
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use rustix::fs::{XattrFlags, removexattr, setxattr};
use std::{
    collections::HashMap,
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{PermissionsExt, chown},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};
use tempfile::TempDir;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct User {
    uid: u32,
    gid: u32,
}

const fn user(uid: u32, gid: u32) -> User {
    User { uid, gid }
}

const USERS: [User; 3] = [user(5001, 600), user(5002, 600), user(5003, 601)];
const DIRS: [&str; 5] = ["", "a", "b", "a/c", "b/c"];
const NAMES: [&str; 2] = ["x", "y"];
const ACL: &str = "system.posix_acl_access";

/// Runs `action` on a thread whose files are accessed as `user`.
fn as_user<T: Send>(user: User, action: impl FnOnce() -> T + Send) -> T {
    let acting = || {
        setfsgid(Gid::from_raw(user.gid));
        setfsuid(Uid::from_raw(user.uid));
        action()
    };
    std::thread::scope(|scope| scope.spawn(acting).join().unwrap())
}

fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// Gives one user `bits` of their own, whatever the mode allows the others.
fn set_acl(path: &Path, uid: u32, bits: u32) {
    let mode = path.metadata().unwrap().permissions().mode();
    let entries = [
        (1, mode >> 6, !0),
        (2, bits, uid),
        (4, mode >> 3, !0),
        (0x10, 5, !0),
        (0x20, mode, !0),
    ];
    let words = entries
        .into_iter()
        .flat_map(|(tag, bits, id): (u32, u32, u32)| [tag | (bits & 7) << 16, id]);
    let acl: Vec<u8> = [2]
        .into_iter()
        .chain(words)
        .flat_map(u32::to_le_bytes)
        .collect();
    setxattr(path, ACL, &acl, XattrFlags::empty()).unwrap();
}

fn files() -> impl Iterator<Item = PathBuf> {
    DIRS.iter()
        .flat_map(|dir| NAMES.map(|name| Path::new(dir).join(name)))
}

/// A source `above/root` that everyone can reach at first, and its mount.
struct Site {
    mount: Mount,
    root: PathBuf,
    _home: TempDir,
}

impl Site {
    fn new(lifetime: &str) -> Self {
        assert!(
            nix::unistd::geteuid().is_root(),
            "only root can act as other users"
        );
        // Under /tmp whatever TMPDIR says, since every directory above the source counts.
        let home = tempfile::tempdir_in("/tmp").unwrap();
        let root = home.path().join("above/root");
        for dir in DIRS {
            fs::create_dir_all(root.join(dir)).unwrap();
        }
        let flags = ["--metadata-ttl", lifetime, "--source-timeout", "1s"];
        let mount = Mount::prepare(root.to_str().unwrap(), &flags);
        for open in [home.path(), mount.scratch.path()] {
            chmod(open, 0o755);
        }
        Self {
            mount,
            root,
            _home: home,
        }
    }

    fn mount_for_all(&self) {
        succeed(self.mount.command().arg("--allow-other"));
    }

    /// Every content has one size, so that nothing but the rule keeps an inode from taking it.
    fn write(&self, name: impl AsRef<Path>, content: &str) {
        fs::write(self.root.join(name), format!("{content:12}")).unwrap();
    }

    fn read(&self, user: User, name: impl AsRef<Path>) -> io::Result<String> {
        let path = self.mount.path(name);
        as_user(user, || fs::read_to_string(path)).map(|text| text.trim_end().into())
    }

    fn set_reachable(&self, reachable: bool) {
        let away = self.root.with_extension("away");
        let (from, to) = if reachable {
            (&away, &self.root)
        } else {
            (&self.root, &away)
        };
        fs::rename(from, to).unwrap();
    }
}

struct Model {
    site: Site,
    rng: fastrand::Rng,
    /// None for indefinite, when only a refresh or a remount ends it.
    lifetime: Option<Duration>,
    refreshed: Instant,
    /// When each user could last read each content at the source. None if they still can.
    readable: HashMap<(User, String), Option<Instant>>,
    /// Files that were opened through the mount and not read yet, with when their lifetime began.
    unread: Vec<(User, File, Instant)>,
    history: Vec<String>,
}

impl Model {
    fn pick<T: Copy>(&mut self, from: &[T]) -> T {
        from[self.rng.usize(..from.len())]
    }

    fn pick_file(&mut self) -> PathBuf {
        Path::new(self.pick(&DIRS)).join(self.pick(&NAMES))
    }

    fn at_source(&self, user: User) -> Vec<Option<String>> {
        let read = |name| fs::read_to_string(self.site.root.join(name)).ok();
        as_user(user, || files().map(read).collect())
    }

    fn note_source(&mut self) {
        for until in self.readable.values_mut() {
            until.get_or_insert_with(Instant::now);
        }
        for user in USERS {
            for content in self.at_source(user).into_iter().flatten() {
                self.readable
                    .insert((user, content.trim_end().into()), None);
            }
        }
    }

    fn lifetime_began(&self) -> Instant {
        // The kernel counts a lifetime in ticks, and rounds up.
        let expired = self
            .lifetime
            .map(|it| Instant::now() - it - Duration::from_millis(50));
        expired.map_or(self.refreshed, |expired| expired.max(self.refreshed))
    }

    /// With no `since`, the source is unreachable, and the rights that were last known apply.
    fn check(&self, user: User, read: io::Result<String>, since: Option<Instant>) {
        if let Ok(content) = read {
            let until = self.readable.get(&(user, content.trim_end().into()));
            let is_allowed = until.is_some_and(|until| until.is_none() || *until >= since);
            assert!(
                is_allowed,
                "{user:?} read {content:?} after {:#?}",
                self.history
            );
        }
    }

    fn change(&mut self) {
        let (file, dir) = (self.pick_file(), self.pick(&[&DIRS[..], &[".."]].concat()));
        let (is_dir, root) = (self.rng.bool(), self.site.root.clone());
        let target = if is_dir {
            root.join(dir)
        } else {
            root.join(&file)
        };
        let (who, content) = (self.pick(&USERS), format!("v{}", self.history.len()));
        let change = match self.rng.u8(..10) {
            _ if !is_dir && !target.exists() => {
                self.site.write(&file, &content);
                "create".into()
            }
            0..=2 => {
                let mode = self.pick(&[0o755, 0o755, 0o750, 0o711, 0o700, 0o705]);
                chmod(&target, mode);
                format!("chmod {mode:o}")
            }
            3 => {
                let gid = self.pick(&USERS).gid;
                chown(&target, Some(who.uid), Some(gid)).unwrap();
                format!("chown {}:{gid}", who.uid)
            }
            4 => {
                let bits = self.pick(&[0, 5]);
                set_acl(&target, who.uid, bits);
                format!("acl {}:{bits}", who.uid)
            }
            5 => {
                let _ = removexattr(&target, ACL);
                chmod(&target, 0o755);
                "open up".into()
            }
            6 if is_dir => {
                let [one, two] = self
                    .pick(&[["a", "b"], ["a/c", "b/c"]])
                    .map(|it| root.join(it));
                let (cwd, exchange) = (rustix::fs::CWD, rustix::fs::RenameFlags::EXCHANGE);
                rustix::fs::renameat_with(cwd, &one, cwd, &two, exchange).unwrap();
                format!("swap {one:?}, not")
            }
            6 | 7 if !is_dir => {
                let to = root.join(self.pick_file());
                fs::rename(&target, &to).unwrap();
                format!("rename to {to:?}")
            }
            _ => {
                self.site.write(&file, &content);
                format!("write {file:?}, not")
            }
        };
        self.history.push(format!("{content}: {change} {target:?}"));
        self.note_source();
    }

    fn read_some(&mut self) {
        for _ in 0..self.rng.usize(..12) {
            let (user, name, since) = (self.pick(&USERS), self.pick_file(), self.lifetime_began());
            let path = self.site.mount.path(&name);
            self.history.push(format!("{} reads {name:?}", user.uid));
            match self.rng.u8(..6) {
                0 => drop(fs::read(path)),
                1 => {
                    let opened = as_user(user, || File::open(path));
                    self.unread.extend(opened.map(|file| (user, file, since)));
                }
                _ => self.check(user, self.site.read(user, name), Some(since)),
            }
        }
    }

    fn read_the_unread(&mut self) {
        for (user, file, since) in std::mem::take(&mut self.unread) {
            self.check(user, io::read_to_string(file), Some(since));
        }
    }

    /// The mount may refuse more than the source only for rules that lie above the source's root.
    fn check_all_after_refresh(&mut self) {
        self.refreshed = Instant::now();
        succeed(&mut self.site.mount.subcommand("refresh"));
        let above = self.site.root.parent().unwrap();
        let is_exact = above.metadata().unwrap().permissions().mode() & 0o111 == 0o111
            && rustix::fs::getxattr(above, ACL, &mut [0u8; 0][..]).is_err();
        for user in USERS {
            for (name, expected) in files().zip(self.at_source(user)) {
                let read = self.site.read(user, &name).ok();
                let is_right = read.as_deref() == expected.as_deref().map(str::trim_end)
                    || (read.is_none() && !is_exact);
                assert!(
                    is_right,
                    "{user:?} read {read:?} from {name:?}, not {expected:?}, after {:#?}",
                    self.history
                );
            }
        }
    }

    fn remount(&mut self, warms_alone: bool) {
        self.read_the_unread();
        self.site.mount.umount();
        self.refreshed = Instant::now();
        if warms_alone {
            self.site.mount.mount();
            succeed(&mut self.site.mount.subcommand("warm"));
            self.site.mount.umount();
        }
        self.site.mount_for_all();
    }

    fn read_in_outage(&mut self) {
        self.site.set_reachable(false);
        for _ in 0..2 {
            let name = self.pick_file();
            USERS
                .iter()
                .for_each(|&user| self.check(user, self.site.read(user, &name), None));
        }
        self.site.set_reachable(true);
        let mut refresh = self.site.mount.subcommand("refresh");
        wait_until("the source is back", || {
            refresh.output().unwrap().status.success()
        });
    }
}

fn run_model(seed: u64, lifetime: Option<Duration>) {
    let flag = lifetime.map_or("indefinite".into(), |it| format!("{}ms", it.as_millis()));
    let mut model = Model {
        site: Site::new(&flag),
        rng: fastrand::Rng::with_seed(seed),
        lifetime,
        refreshed: Instant::now(),
        readable: HashMap::new(),
        unread: Vec::new(),
        history: vec![format!("seed {seed}")],
    };
    files().for_each(|name| model.site.write(&name, name.to_str().unwrap()));
    model.note_source();
    model.site.mount_for_all();
    for step in 1..=40 {
        (0..model.rng.usize(1..4)).for_each(|_| model.change());
        model.read_some();
        let event = model.rng.u8(..24);
        model.history.push(format!("event {event}"));
        match event {
            0 | 1 => model.remount(event == 1),
            2 => model.read_in_outage(),
            3 => {
                model.remount(true);
                model.read_in_outage();
            }
            4..8 => model.read_the_unread(),
            _ if step % 10 == 0 => model.check_all_after_refresh(),
            _ => {}
        }
    }
    model.read_the_unread();
}

/// `AICACHE_SEEDS=100` runs more of them.
#[test]
fn nobody_reads_what_they_could_not_have_read_within_the_lifetime() {
    let seeds = std::env::var("AICACHE_SEEDS").map_or(6, |it| it.parse().unwrap());
    std::thread::scope(|scope| {
        for first in 0..6 {
            let lifetime = (first % 2 == 0).then_some(Duration::from_secs(2));
            scope.spawn(move || {
                (first..seeds)
                    .step_by(6)
                    .for_each(|seed| run_model(seed, lifetime))
            });
        }
    });
}

#[test]
fn the_owner_of_the_root_is_refused_if_the_directory_above_it_is_closed() {
    let site = Site::new("60s");
    site.write("x", "secret");
    chown(&site.root, Some(USERS[0].uid), Some(USERS[0].gid)).unwrap();
    chmod(site.root.parent().unwrap(), 0o700);
    site.mount_for_all();
    assert!(site.read(USERS[0], "x").is_err());
    chown(site.root.parent().unwrap(), None, Some(USERS[0].gid)).unwrap();
    chmod(site.root.parent().unwrap(), 0o750);
    succeed(&mut site.mount.subcommand("refresh"));
    assert!(site.read(USERS[0], "x").is_ok() && site.read(USERS[2], "x").is_err());
}

#[test]
fn what_comes_into_a_closed_directory_is_neither_read_nor_listed() {
    let (site, user) = (Site::new("60s"), USERS[0]);
    site.write("a/x", "public");
    site.write("b/x", "public");
    site.mount_for_all();
    let unread = as_user(user, || File::open(site.mount.path("a/x"))).unwrap();
    assert_eq!(site.read(user, "b/x").unwrap(), "public");
    for dir in ["a", "b"] {
        chmod(&site.root.join(dir), 0o700);
    }
    for name in ["a/x", "a/y", "b/y"] {
        site.write(name, "secret");
    }
    assert!(io::read_to_string(unread).is_err() && site.read(user, "a/y").is_err());
    let list = || fs::read_dir(site.mount.path("b"))?.collect::<io::Result<Vec<_>>>();
    assert!(as_user(user, list).is_err());
}

#[test]
fn a_file_that_was_closed_before_its_directory_was_opened_stays_closed() {
    let site = Site::new("60s");
    site.write("a/x", "secret");
    chmod(&site.root.join("a"), 0o700);
    site.mount_for_all();
    assert!(site.mount.read("a/x").starts_with(b"secret") && site.mount.path("a/x").exists());
    chmod(&site.root.join("a/x"), 0o600);
    chmod(&site.root.join("a"), 0o755);
    site.write("a/y", "public");
    assert!(site.mount.path("a/y").exists());
    wait_until("the directory is open", || {
        assert!(site.read(USERS[0], "a/x").is_err());
        site.mount.subcommand("refresh").output().unwrap();
        site.read(USERS[0], "a/y").is_ok()
    });
}

#[test]
fn saved_names_are_shown_to_others_in_an_outage_only_if_they_have_their_acls() {
    let site = Site::new("60s");
    site.write("x", "barred");
    set_acl(&site.root.join("x"), USERS[0].uid, 0);
    site.mount.mount();
    for has_acls in [false, true] {
        succeed(&mut site.mount.subcommand("warm"));
        site.mount.umount();
        site.mount_for_all();
        site.set_reachable(false);
        assert!(site.read(USERS[0], "x").is_err() && site.mount.read("x").starts_with(b"barred"));
        assert_eq!(site.read(USERS[1], "x").is_ok(), has_acls);
        site.set_reachable(true);
        let mut refresh = site.mount.subcommand("refresh");
        wait_until("the source is back", || {
            refresh.output().unwrap().status.success()
        });
    }
}

#[test]
fn a_rewrite_that_looks_like_a_chmod_is_not_read_through_a_directory_that_was_closed() {
    let (site, user) = (Site::new("60s"), USERS[0]);
    // So many names in a row are a job's, and the last ones are opened without asking the source.
    let names: Vec<_> = (0..1100).map(|index| format!("a/{index}")).collect();
    names.iter().for_each(|name| site.write(name, "public"));
    site.mount_for_all();
    site.write("x", "settled");
    assert_eq!(site.read(user, "x").unwrap(), "settled");
    names
        .iter()
        .for_each(|name| assert!(site.mount.path(name).exists()));
    let (secret, owned) = (site.root.join("a/1099"), site.root.join("a/1098"));
    let modified = secret.metadata().unwrap().modified().unwrap();
    chmod(&site.root.join("a"), 0o700);
    site.write(&secret, "secret");
    File::open(secret).unwrap().set_modified(modified).unwrap();
    chmod(&owned, 0o600);
    assert!(site.read(user, "a/1099").is_err());
    assert!(site.mount.read("a/1098").starts_with(b"public"));
}
