"""Made the run in `v3_link`: a claim whose link has every field set."""

from pathlib import Path

from cloudckpt._format.records import BackupLink, RetentionRules
from cloudckpt._repository.log.location import Location
from cloudckpt._repository.log.writer import LogWriter

if __name__ == "__main__":
    location = Location.open(Path(__file__).with_name("v3_link"))
    link = BackupLink(
        primary="/mnt/disk/run", backup="s3://bucket/run", needs_options=True, host="minio:9000"
    )
    LogWriter(location, location.read_head(), None, RetentionRules(), None, has_backup=True, link=link)
