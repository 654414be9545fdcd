//! The routes for search, pods, rights, code and lineage.
