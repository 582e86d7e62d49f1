//! The file of `--output`, which a reader never finds half written, and which has one writer at a time.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    os::{
        fd::RawFd,
        unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use anyhow::Context;
use filedescriptor::FileDescriptor;
use xxhash_rust::xxh3::xxh3_64;

use super::spool::Spool;
use crate::model::printable;

/// As in the kernel.
const MAX_LINKS: usize = 40;

/// What becomes of a file's earlier contents.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Earlier {
    Replace,
    Keep,
}

enum Target {
    /// A descriptor, a pipe or a device.
    Stream(Spool),
    /// Locked.
    File {
        file: File,
        /// Whether it must be emptied before the first write.
        is_stale: bool,
    },
    /// Until the first write. `old` is locked.
    Staged { staging: Staging, path: PathBuf, old: Option<File> },
}

pub struct ReportFile {
    name: PathBuf,
    target: Target,
}

impl ReportFile {
    /// Checks now that the file can be written, and leaves what it holds until there is something to replace it.
    pub fn prepare(name: &Path, earlier: Earlier) -> anyhow::Result<Self> {
        let target = Target::open(name, earlier).with_context(|| cannot_write(name))?;
        Ok(Self { name: name.into(), target })
    }

    /// The first write replaces the file in one step. Each later one is appended whole, or not at all.
    pub fn write(&mut self, text: &str) -> anyhow::Result<()> {
        self.target.write(text).with_context(|| cannot_write(&self.name))
    }

    /// Returns false if a signal ended the wait for a pipe's reader.
    pub fn finish(&self) -> anyhow::Result<bool> {
        let Target::Stream(spool) = &self.target else { return Ok(true) };
        spool.finish().with_context(|| cannot_write(&self.name))
    }
}

impl Target {
    fn open(name: &Path, earlier: Earlier) -> io::Result<Self> {
        let path = follow_links(name)?;
        let own_descriptors = PathBuf::from(format!("/proc/{}/fd", std::process::id()));
        // A copy shares the descriptor's offset, so that the report and other output do not overwrite each other.
        if let Some(number) =
            path.strip_prefix(own_descriptors).ok().and_then(|name| name.to_str()?.parse::<RawFd>().ok())
        {
            let mut copy = FileDescriptor::dup(&number).map_err(io::Error::other)?;
            // An empty write fails on a descriptor that is open only for reading.
            return copy.write(&[]).and_then(|_| Spool::new(copy)).map(Self::Stream);
        }
        if is_descriptor(&path) || fs::metadata(&path).is_ok_and(|found| !found.is_file()) {
            return Spool::new(File::options().append(true).open(&path)?).map(Self::Stream);
        }
        // In this order, because another writer's lock moves from its staging file to the file itself.
        let staging = Staging::create(&path);
        let old = match File::options().read(earlier == Earlier::Keep).append(true).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(Self::Staged { staging: staging?, path, old: None });
            }
            opened => locked(opened?)?,
        };
        match staging {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Err(error),
            _ if earlier == Earlier::Keep => end_last_line(&old).map(|()| Self::File { file: old, is_stale: false }),
            Ok(staging) if old.metadata()?.nlink() == 1 => Ok(Self::Staged { staging, path, old: Some(old) }),
            // It has other names, or its folder is read-only.
            _ => Ok(Self::File { file: old, is_stale: true }),
        }
    }

    fn write(&mut self, text: &str) -> io::Result<()> {
        match self {
            Self::Stream(spool) => spool.write(text.into()),
            Self::File { file, is_stale } => {
                if std::mem::take(is_stale) {
                    file.set_len(0)?;
                }
                let length = file.metadata()?.len();
                file.write_all(text.as_bytes()).inspect_err(|_| drop(file.set_len(length)))
            }
            Self::Staged { staging, path, old } => {
                match (staging.replace(path, old.as_ref(), text), old.take()) {
                    (Ok(file), _) => *self = Self::File { file, is_stale: false },
                    // A file that is mounted into a container, or is another user's in /tmp, can only be written over.
                    (Err(error), Some(file)) if matches!(error.raw_os_error(), Some(libc::EBUSY | libc::EPERM)) => {
                        *self = Self::File { file, is_stale: true };
                        return self.write(text);
                    }
                    (Err(error), _) => return Err(error),
                }
                Ok(())
            }
        }
    }
}

/// A hidden file beside the real one. Its name follows from that one's, so that its lock stands for a file that does
/// not exist yet.
struct Staging {
    file: File,
    path: Option<PathBuf>,
}

impl Staging {
    fn create(real: &Path) -> io::Result<Self> {
        let hash = xxh3_64(real.file_name().unwrap_or_default().as_encoded_bytes());
        let path = real.with_file_name(format!(".mcast-probe-{hash:016x}"));
        if let Ok(found) = File::options().append(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(&path) {
            // A writer that was killed left it.
            let _lock = locked(found)?;
            fs::remove_file(&path)?;
        }
        let created = File::options().append(true).create_new(true).open(&path);
        let file = locked(
            created.map_err(|error| if error.kind() == io::ErrorKind::AlreadyExists { in_use() } else { error })?,
        )?;
        Ok(Self { file, path: Some(path) })
    }

    fn replace(&mut self, real: &Path, old: Option<&File>, text: &str) -> io::Result<File> {
        if let Some(old) = old {
            self.file.set_permissions(old.metadata()?.permissions())?;
        }
        self.file.write_all(text.as_bytes())?;
        self.file.sync_data()?;
        self.path.iter().try_for_each(|path| fs::rename(path, real))?;
        self.path = None;
        self.file.try_clone()
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // The next writer removes one that is left.
        let _ = self.path.take().map(fs::remove_file);
    }
}

/// The file that a name leads to, whether or not it exists. A descriptor's link is not followed.
fn follow_links(name: &Path) -> io::Result<PathBuf> {
    if name.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    let mut path = std::path::absolute(name)?;
    for _ in 0..MAX_LINKS {
        let (folder, last) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::IsADirectory)?;
        path = fs::canonicalize(folder)?.join(last);
        match fs::read_link(&path) {
            Ok(next) if !is_descriptor(&path) => path = path.with_file_name("").join(next),
            _ => break,
        }
    }
    Ok(path)
}

fn is_descriptor(path: &Path) -> bool {
    path.starts_with("/proc") && path.parent().is_some_and(|folder| folder.ends_with("fd"))
}

/// A file system without locks, as Lustre may be, has no such guard.
fn locked(file: File) -> io::Result<File> {
    if let Err(TryLockError::WouldBlock) = file.try_lock() { Err(in_use()) } else { Ok(file) }
}

fn in_use() -> io::Error {
    io::Error::new(io::ErrorKind::ResourceBusy, "another mcast-probe is writing it")
}

fn end_last_line(mut file: &File) -> io::Result<()> {
    let mut last = [b'\n'];
    file.read_at(&mut last, file.metadata()?.len().saturating_sub(1))?;
    if last == [b'\n'] { Ok(()) } else { file.write_all(b"\n") }
}

fn cannot_write(path: &Path) -> String {
    let name = printable(&path.to_string_lossy());
    format!("cannot write {name} (give --output a file of its own, in a folder that you may write to)")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_the_old_file_until_the_first_write_and_follows_links() {
        let folder = tempfile::tempdir().unwrap();
        let (target, link) = (folder.path().join("run.json"), folder.path().join("latest.json"));
        fs::write(&target, "old\n").unwrap();
        std::os::unix::fs::symlink(&target, &link).unwrap();
        let mut file = ReportFile::prepare(&link, Earlier::Replace).unwrap();
        assert_eq!(fs::read_to_string(&target).unwrap(), "old\n");
        file.write("one\n").unwrap();
        file.write("two\n").unwrap();
        assert_eq!(fs::read_to_string(&target).unwrap(), "one\ntwo\n");
        assert!(link.is_symlink());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    }

    #[test]
    fn refuses_a_folder_and_a_missing_one() {
        let folder = tempfile::tempdir().unwrap();
        for path in
            [folder.path().into(), folder.path().join("missing/run.json"), folder.path().join("new/"), PathBuf::new()]
        {
            assert!(ReportFile::prepare(&path, Earlier::Replace).is_err(), "{path:?}");
        }
    }

    #[test]
    fn a_second_writer_is_refused_before_and_after_the_first_write() {
        let folder = tempfile::tempdir().unwrap();
        for (earlier, exists) in
            [(Earlier::Replace, false), (Earlier::Replace, true), (Earlier::Keep, false), (Earlier::Keep, true)]
        {
            let path = folder.path().join("run.json");
            if exists {
                fs::write(&path, "old").unwrap()
            } else {
                drop(fs::remove_file(&path))
            }
            let mut first = ReportFile::prepare(&path, earlier).unwrap();
            for text in ["one\n", "two\n"] {
                assert!(
                    [Earlier::Replace, Earlier::Keep].iter().all(|&second| ReportFile::prepare(&path, second).is_err())
                );
                first.write(text).unwrap();
            }
            let kept = if exists && earlier == Earlier::Keep { "old\n" } else { "" };
            assert_eq!(fs::read_to_string(&path).unwrap(), format!("{kept}one\ntwo\n"));
        }
    }

    #[test]
    fn a_dangling_link_and_a_hard_link_stay_links() {
        let folder = tempfile::tempdir().unwrap();
        let [real, soft, hard] = ["real", "soft", "hard"].map(|name| folder.path().join(name));
        std::os::unix::fs::symlink("real", &soft).unwrap();
        ReportFile::prepare(&soft, Earlier::Replace).unwrap().write("one").unwrap();
        fs::hard_link(&real, &hard).unwrap();
        ReportFile::prepare(&hard, Earlier::Replace).unwrap().write("two").unwrap();
        assert!(soft.is_symlink() && fs::read_to_string(&soft).unwrap() == "two");
    }
}
