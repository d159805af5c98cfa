"""Pictures and audio clips: finding, decoding and corrupting them."""
