//! mckey's exchange on the wire.
