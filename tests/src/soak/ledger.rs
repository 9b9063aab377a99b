//! A record of the calls that ran, kept in a file so that it outlives a killed server.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use ringcall::{Bytes, Status};

/// Each id has a slot, until a later one takes it.
const SLOTS: u64 = 1 << 18;

/// Notices a call that runs twice.
#[ringcall::service]
pub trait Ledger {
    /// Writes `id` down and returns its complement. If it is there already, the server exits.
    async fn enter(&self, id: u64) -> Result<u64, Status>;

    /// The same, after the server has passed the call to itself `hops` times.
    async fn relay(&self, id: u64, hops: u8, padding: Bytes) -> Result<u64, Status>;

    /// Returns the data, after the server has passed it to itself `hops` times.
    async fn bounce(&self, hops: u8, data: Bytes) -> Result<Bytes, Status>;
}

/// The ledger's file.
#[derive(Debug)]
pub struct Book(Mutex<File>);

impl Book {
    /// Opens the file, which must exist.
    pub fn open(path: &Path) -> Result<Self, Status> {
        let file = File::options().read(true).write(true).open(path)?;
        file.set_len(SLOTS * 8)?;
        Ok(Self(Mutex::new(file)))
    }

    pub(super) fn holds(&self, id: u64) -> Result<bool, Status> {
        holds(&self.0.lock().unwrap(), id)
    }
}

fn holds(file: &File, id: u64) -> Result<bool, Status> {
    let mut slot = [0; 8];
    file.read_exact_at(&mut slot, id % SLOTS * 8)?;
    Ok(slot == id.to_le_bytes())
}

/// Implements [`Ledger`].
#[derive(Debug)]
pub struct Clerk {
    /// Where calls are written down.
    pub book: Book,
    /// A client of its own server.
    pub itself: Arc<OnceLock<LedgerClient>>,
}

impl Ledger for Clerk {
    async fn relay(&self, id: u64, hops: u8, padding: Bytes) -> Result<u64, Status> {
        let itself = self.itself.get().expect("it is set before the server runs");
        match hops.checked_sub(1) {
            Some(hops) => itself.relay(id, hops, padding).await,
            None => self.enter(id).await,
        }
    }

    async fn bounce(&self, hops: u8, data: Bytes) -> Result<Bytes, Status> {
        let itself = self.itself.get().expect("it is set before the server runs");
        match hops.checked_sub(1) {
            Some(hops) => itself.bounce(hops, data).await,
            None => Ok(data),
        }
    }

    async fn enter(&self, id: u64) -> Result<u64, Status> {
        let file = self.book.0.lock().unwrap();
        if holds(&file, id)? {
            // An error might go to a caller that has stopped listening.
            eprintln!("call {id} ran twice");
            std::process::exit(1);
        }
        file.write_all_at(&id.to_le_bytes(), id % SLOTS * 8)?;
        Ok(!id)
    }
}
