//! allfold
