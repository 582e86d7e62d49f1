//! `doctor` on Soft-RoCE.
