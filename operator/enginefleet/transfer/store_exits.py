"""The exit statuses of `transfer.store` other than 0 and 1, for a caller that must not import boto3."""

EXIT_ABSENT = 3
EXIT_DISK_FULL = 4
