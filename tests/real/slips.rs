//! The likeliest slip with each command that deletes or overwrites.
