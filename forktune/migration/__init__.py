"""All that is known of earlier releases. It turns what they stored into the types of today."""
