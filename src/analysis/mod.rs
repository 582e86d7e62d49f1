//! Saved reports: reading them, and comparing them.
