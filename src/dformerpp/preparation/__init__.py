"""From official downloads and annotation files to dataset folders."""
