//! The fuzz targets. Each panics only if its input makes aicache panic, hang or return wrong bytes.
//!
//! Disk formats check themselves, so their targets change a real file and then mend its checksums.
//! Otherwise no input would get past the first check.

mod servers;
mod world;

use aicache::{
    cache::{disk::DiskFile, index::SLOT_BYTES},
    catalog::{FileId, Requester},
    control::{
        Server,
        frame::{Frame, Kind},
        order_file::{self, Roots},
    },
    prefetch::wire,
};
use std::sync::Arc;
use world::{DISK_BYTES, MemoryDisk, with_vfs};

pub type Target = fn(&[u8]);

pub const ALL: [(&str, Target); 7] = [
    ("control", control),
    ("index", index),
    ("listing", servers::listing),
    ("names", names),
    ("nfs4_acl", servers::nfs4_acl),
    ("order_file", order_file),
    ("refusal", servers::refusal),
];

/// Flips the bits of `bytes` that are set in `mask`, which may also lengthen it.
fn flip(bytes: &mut Vec<u8>, mask: &[u8]) {
    bytes.resize(bytes.len().max(mask.len()), 0);
    bytes.iter_mut().zip(mask).for_each(|(to, by)| *to ^= by);
}

/// The first byte sizes the next mount's disk tier. The rest changes the slots.
fn index(input: &[u8]) {
    let Some((&sixteenths, mask)) = input.split_first() else {
        return;
    };
    let disk = MemoryDisk::filled();
    disk.change(DiskFile::Index, |index| {
        let mut slots = index.split_off(SLOT_BYTES);
        flip(&mut slots, mask);
        for slot in slots.chunks_exact_mut(SLOT_BYTES) {
            let (fields, seal) = slot.split_at_mut(SLOT_BYTES - 4);
            seal.copy_from_slice(&blake3::hash(fields).as_bytes()[..4]);
        }
        index.extend(slots);
    });
    let disk_bytes = DISK_BYTES * u64::from(sixteenths) / 16;
    with_vfs(disk, disk_bytes, async |_| {});
}

/// The first byte cuts the records short. The rest changes them.
fn names(input: &[u8]) {
    const FILE_HEADER: usize = 16;
    const CHUNK_HEADER: usize = 36;
    let Some((&cut, mask)) = input.split_first() else {
        return;
    };
    let disk = MemoryDisk::filled();
    disk.change(DiskFile::Names, |file| {
        let mut records = file.split_off(FILE_HEADER + CHUNK_HEADER);
        records.truncate(records.len().saturating_sub(cut.into()));
        flip(&mut records, mask);
        file.truncate(FILE_HEADER);
        file.extend((records.len() as u32).to_le_bytes());
        file.extend(blake3::keyed_hash(&[0; 32], &records).as_bytes());
        file.extend(records);
    });
    with_vfs(disk, DISK_BYTES, async |_| {});
}

/// Steps with `|` between them. Each starts with `F` for a frame as it is, `R` for a read of every
/// file, `U` for a request from another user, or anything else for a request from the operator.
fn control(input: &[u8]) {
    with_vfs(MemoryDisk::default(), DISK_BYTES, async |vfs| {
        let server = Server::new(vfs.clone(), tokio::runtime::Handle::current(), 1);
        for (exchange, step) in (0..16).zip(input.split(|&byte| byte == b'|')) {
            match step.split_first() {
                Some((b'F', frame)) => drop(answer(&server, 0, frame).await),
                Some((b'R', _)) => world::read_everything(vfs).await,
                Some((b'U', message)) => request(&server, 1000, exchange, message).await,
                _ => request(&server, 0, exchange, step).await,
            }
        }
    });
}

async fn request(server: &Arc<Server>, uid: u32, exchange: u64, message: &[u8]) {
    let mut frame = Frame::of(Kind::Send, exchange, message, 0);
    while answer(server, uid, &frame.encode()).await == Kind::Pending {
        frame = Frame::of(Kind::Poll, exchange, &[], 0);
    }
}

async fn answer(server: &Arc<Server>, uid: u32, frame: &[u8]) -> Kind {
    let (reply, replied) = tokio::sync::oneshot::channel();
    let sender = Requester {
        uid,
        gid: uid,
        thread: 1,
    };
    server.receive(FileId::ROOT, sender, frame, |frame| {
        drop(reply.send(frame));
    });
    let frame = replied.await.expect("every frame is answered");
    Frame::decode(&frame).expect("with a frame").kind
}

/// What the parser accepts is one epoch of as many entries as it counted, none of them absolute.
fn order_file(input: &[u8]) {
    for relative in ["", "train"] {
        let roots = Roots {
            relative: relative.into(),
            absolute: vec![
                ("/mnt".into(), "".into()),
                ("s3://b/".into(), "train".into()),
            ],
        };
        let mut body = Vec::new();
        let Ok(entries @ 1..) = order_file::read(input, &roots, &mut body) else {
            continue;
        };
        match wire::epoch_ends(&body) {
            Ok(ends) => assert_eq!(ends, [entries as u32]),
            Err(error) => assert!(error.to_string().contains("is longer than"), "{error}"),
        }
        assert!(wire::entries(&body).all(|entry| !entry.path.starts_with(b"/")));
    }
}
