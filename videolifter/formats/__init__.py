"""One module for each file format. Import them singly: `ply` needs torch and `video` FFmpeg."""
