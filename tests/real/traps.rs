//! Commands that must not mislead an operator.
