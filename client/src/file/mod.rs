//! Open files.
//!
//! A [`File`] is one handle, and all handles to one file share an [`OpenFile`]. The parts in [`state`] own what is known
//! of the file, and decide. The other modules wait, send requests and call the kernel, each for one kind of operation.

mod append;
pub(crate) mod gateway;
mod handle;
mod holes;
mod in_session;
mod inquiries;
mod lease;
mod locks;
mod logged;
mod objects;
mod open;
mod open_file;
mod pages;
mod patch;
mod privileges;
mod read;
mod read_ahead;
mod read_direct;
mod resume;
mod small;
mod state;
mod token;
mod write;

pub use append::AppendTurn;
pub use handle::File;
pub(crate) use open_file::OpenFile;
pub(crate) use read::part_of;
pub(crate) use read_direct::STEP;
