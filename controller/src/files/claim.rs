//! Room that a writer on the host has taken and no folder shows yet, told to the other writers by a
//! file.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

const EXTENSION: &str = "claim";

/// Its file stays locked for as long as the writer lives, so a writer that is killed claims
/// nothing.
pub(super) struct Claim {
    path: PathBuf,
    file: File,
    bytes: u64,
}

impl Claim {
    /// The caller has to keep [`total`] from running meanwhile, which would delete a file that is
    /// not locked yet.
    pub fn new(folder: &Path) -> io::Result<Self> {
        let path = folder.join(format!("{:016x}.{EXTENSION}", fastrand::u64(..)));
        let file = File::create_new(&path)?;
        file.lock()?;
        Ok(Self {
            path,
            file,
            bytes: 0,
        })
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn set(&mut self, bytes: u64) -> io::Result<()> {
        self.file.write_all_at(&bytes.to_le_bytes(), 0)?;
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// What the living writers claim in all. The files of dead ones are deleted.
pub(super) fn total(folder: &Path) -> io::Result<u64> {
    let mut total: u64 = 0;
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path
            .extension()
            .is_none_or(|extension| extension != EXTENSION)
        {
            continue;
        }
        // Its writer may just have ended.
        let Ok(file) = File::open(&path) else {
            continue;
        };
        if file.try_lock().is_ok() {
            let _ = fs::remove_file(&path);
            continue;
        }
        let mut bytes = [0; 8];
        file.read_at(&mut bytes, 0)?;
        total = total.saturating_add(u64::from_le_bytes(bytes));
    }
    Ok(total)
}
