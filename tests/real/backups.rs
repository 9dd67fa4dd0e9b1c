//! Incremental backups and restores.
