//! The bytes of a request, and the check of its echo.

use anyhow::{Result, ensure};
use bytes::Bytes;

/// `size` random bytes on the heap.
pub(crate) fn message(size: usize) -> Bytes {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(0).fill(&mut bytes);
    bytes.into()
}

pub(crate) fn check(request: &[u8], reply: &[u8]) -> Result<()> {
    ensure!(request == reply, "a reply differs from its request");
    Ok(())
}
