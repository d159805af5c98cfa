"""Images and audio: finding, decoding and corrupting them."""
