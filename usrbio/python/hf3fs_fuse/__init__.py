"""The Python helpers of DeepSeek's 3FS, served by RedFS."""
