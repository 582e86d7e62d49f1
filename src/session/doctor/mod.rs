//! The checks of `doctor`.
