//! One writer for each format of `report` and `compare`.
