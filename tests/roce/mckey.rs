//! The mckey mode against stock mckey, on Soft-RoCE.
