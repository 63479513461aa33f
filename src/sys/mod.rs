//! System calls and memory that safe Rust cannot express. All unsafe code is here.

pub mod gate;
pub mod ioctl;
pub mod journal;
pub mod memory;
pub mod process;
pub mod watch;
