"""Images, audio and video: finding, decoding and corrupting them."""
