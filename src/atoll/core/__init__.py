"""What every layer needs: errors, seeds, hashes, files and the device."""
