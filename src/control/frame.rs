//! One `ioctl`'s worth of a message.

use crate::sys::ioctl::BUFFER_BYTES;

const MAGIC: &[u8; 4] = b"aicc";
const VERSION: u16 = 1;
const HEADER_BYTES: usize = 28;
pub const MAX_PAYLOAD_BYTES: usize = BUFFER_BYTES - HEADER_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Send = 1,
    Poll,
    More,
    Pending,
    Reply,
    Unknown,
    Refused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    pub kind: Kind,
    pub exchange: u64,
    pub offset: u32,
    pub total: u32,
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// As much of `message` from `offset` on as one frame holds.
    pub fn of(kind: Kind, exchange: u64, message: &'a [u8], offset: u32) -> Self {
        let rest = message.get(offset as usize..).unwrap_or_default();
        Self {
            kind,
            exchange,
            offset,
            total: message.len() as u32,
            payload: &rest[..rest.len().min(MAX_PAYLOAD_BYTES)],
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let fields: [&[u8]; 8] = [
            MAGIC,
            &VERSION.to_le_bytes(),
            &(self.kind as u16).to_le_bytes(),
            &self.exchange.to_le_bytes(),
            &self.offset.to_le_bytes(),
            &self.total.to_le_bytes(),
            &(self.payload.len() as u32).to_le_bytes(),
            self.payload,
        ];
        fields.concat()
    }

    pub fn decode(bytes: &'a [u8]) -> Result<Self, String> {
        use Kind::*;
        let malformed = || "not a frame of the control protocol".to_string();
        let (header, rest) = bytes
            .split_first_chunk::<HEADER_BYTES>()
            .ok_or_else(malformed)?;
        let number = |at: usize, len: usize| {
            let bytes = header[at..at + len].iter().rev();
            bytes.fold(0, |number, &byte| number << 8 | u64::from(byte))
        };
        if !header.starts_with(MAGIC) {
            return Err(malformed());
        }
        if number(4, 2) != u64::from(VERSION) {
            return Err(format!(
                "the other side speaks protocol {}, and this one {VERSION}",
                number(4, 2)
            ));
        }
        let kinds = [Send, Poll, More, Pending, Reply, Unknown, Refused];
        Ok(Self {
            kind: kinds
                .into_iter()
                .find(|&kind| kind as u64 == number(6, 2))
                .ok_or_else(malformed)?,
            exchange: number(8, 8),
            offset: number(16, 4) as u32,
            total: number(20, 4) as u32,
            payload: rest.get(..number(24, 4) as usize).ok_or_else(malformed)?,
        })
    }
}
