//! The testbed's controls over HTTP, for scripts. They know no latency and no fault.
//!
//! Post JSON to `/_testbed/COMMAND`: a [`Link`](super::Link) to `link`, [`Faults`](super::Faults)
//! to `faults`, a [`Series`](super::Series) to `generate`, or a key, seed and size to `put`.
//! `counters` and `take-counters` answer with JSON, and `tape` with the bytes that seeds cut from.

use super::server::{Answer, answer};
use super::{Content, State, content};
use bytes::Bytes;
use http::StatusCode;
use serde_json::{from_slice, to_vec};

/// No bucket can have this name.
pub(super) const PATH: &str = "_testbed/";

#[derive(serde::Deserialize)]
struct Put {
    key: String,
    seed: u64,
    size: u64,
}

pub(super) fn serve(state: &State, command: &str, body: &[u8]) -> Answer {
    match obey(state, command, body) {
        Ok(reply) => answer(StatusCode::OK, reply),
        Err(error) => answer(StatusCode::BAD_REQUEST, error.to_string()),
    }
}

fn obey(state: &State, command: &str, body: &[u8]) -> anyhow::Result<Bytes> {
    match command {
        "tape" => return Ok(content::tape()),
        "counters" => return Ok(to_vec(&*state.counters.lock())?.into()),
        "take-counters" => return Ok(to_vec(&std::mem::take(&mut *state.counters.lock()))?.into()),
        "link" => state.schedule.lock().link = from_slice(body)?,
        "faults" => drop(state.faults.send_replace(from_slice(body)?)),
        "generate" => state.store.write().generate(from_slice(body)?),
        "enable-versioning" => state.store.write().versioning = true,
        "put" => {
            let Put { key, seed, size } = from_slice(body)?;
            state
                .store
                .write()
                .write(&key, Some(Content::Generated { seed, size }));
        }
        _ => anyhow::bail!("no such command: {command}"),
    }
    Ok(Bytes::new())
}
