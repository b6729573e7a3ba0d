"""What a running function can ask of jaxcb. Released pickles name this package."""
