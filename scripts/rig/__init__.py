"""What scripts/reach, scripts/compare and scripts/soak share. It needs only Python 3.9."""
