//! Files mapped as shared memory.

use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::os::fd::AsRawFd;
use std::path::Path;

/// A type that may live in shared memory.
///
/// # Safety
/// All zeros must be a valid value, and every field must allow changes by another process.
pub unsafe trait Shared {}

/// A mapped file that starts with a `T`.
pub struct Mapping<T: Shared> {
    start: *mut u8,
    length: usize,
    head: PhantomData<T>,
}

// SAFETY: `Shared` types are made for use from several threads.
unsafe impl<T: Shared> Send for Mapping<T> {}
// SAFETY: as above.
unsafe impl<T: Shared> Sync for Mapping<T> {}

impl<T: Shared> Mapping<T> {
    /// Makes a sparse, zeroed file with `extra` bytes after the `T`.
    pub fn create(path: &Path, extra: usize) -> io::Result<Self> {
        File::create_new(path)?.set_len((size_of::<T>() + extra) as u64)?;
        Self::open(path)
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        let length = file.metadata()?.len() as usize;
        if length < size_of::<T>() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping, at an address that the kernel picks.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), length, access, libc::MAP_SHARED, file.as_raw_fd(), 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { start: start.cast(), length, head: PhantomData })
    }

    /// The first byte after the `T`.
    pub fn extra(&self) -> *mut u8 {
        self.start.wrapping_add(size_of::<T>())
    }
}

impl<T: Shared> std::ops::Deref for Mapping<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned, long enough, and valid as `Shared` promises.
        unsafe { &*self.start.cast() }
    }
}

impl<T: Shared> Drop for Mapping<T> {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `open`, and nothing borrows it any more.
        unsafe { libc::munmap(self.start.cast(), self.length) };
    }
}
