"""The CLI's record of its sessions on disk, and snapshots of it."""
