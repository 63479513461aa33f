//! Plain reads and writes of objects, for the shared cache. A source's store is never written to.

use super::{
    Store,
    client::{Action, Call, collect, header},
    response::content_range,
};
use crate::source::{Error, Result};
use bytes::Bytes;
use std::ops::Range;

/// Room for a whole entry, should the server ignore the range.
const MAX_OBJECT_BYTES: usize = 2 << 20;

impl Store {
    /// What the object has of `range`, unchecked, if it exists.
    pub async fn get_raw(&self, name: &str, range: Range<u64>) -> Result<Option<Vec<u8>>> {
        let key = self.key(name.as_bytes())?;
        let mut call = Call::new(Action::Read, &key);
        call.set_range(&range);
        let response = match self.client.send(&call).await {
            Err(Error::NotFound) => return Ok(None),
            // It ends before the range starts.
            Err(Error::Changed) => return Ok(Some(Vec::new())),
            response => response?,
        };
        let sent = header(response.headers(), "content-range").and_then(content_range);
        let start = sent.map_or(0, |(sent, _)| sent.start);
        let mut bytes = collect(response.into_body(), MAX_OBJECT_BYTES).await?;
        bytes.truncate(range.end.saturating_sub(start) as usize);
        bytes.drain(..bytes.len().min(range.start.saturating_sub(start) as usize));
        bytes.shrink_to_fit();
        Ok(Some(bytes))
    }

    pub async fn put_raw(&self, name: &str, body: Bytes) -> Result<()> {
        let key = self.key(name.as_bytes())?;
        let call = Call {
            body,
            ..Call::new(Action::Write, &key)
        };
        self.client.send(&call).await.map(drop)
    }
}
