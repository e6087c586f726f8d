"""Redaction of URLs, so that names, logs and error messages hold no credential.

Any query parameter may be a credential, and any may select the file. A redacted URL therefore has
no user or password, and a digest in place of its query. The parameters of a cloud signature are
left out of the digest, so that a URL keeps its name when it is signed again.

A redacted URL is the `image_path` in results and part of checkpoint keys, so it is a stored format.
"""

import hashlib
import re
from urllib.parse import unquote

_REDACTED_QUERY_PATTERN = re.compile(r"redacted=[0-9a-f]{16}")
#: Matches the start of a URL. `pathlib` reduces the two slashes after a scheme to one separator.
_URL_START_PATTERN = re.compile(
    r"\b(?!(?:file|zip|tar|gzip|vrt):)[a-z][a-z0-9+]+://|\b(?:https?|ftp):[/\\]"
    r"|/vsicurl(?:_streaming)?(?:\?|/(?!\w+:/))",
    re.IGNORECASE,
)
#: Matches a user and password. An unescaped "/", "?" or "#" in a password is not a port's end.
_USER_INFO_PATTERN = re.compile(r"(?:[^/:?#\[]*:(?!\d*(?:[/\\?#]|$))[^@]*@)?(?:[^/?#]*@)?")
#: Matches a URL in a message, or a file name with a query, up to any punctuation that follows it.
_URL_IN_TEXT_PATTERN = re.compile(
    rf"(?:(?P<url>{_URL_START_PATTERN.pattern})|\?(?=[\w.%-]+=))"
    r"\S*?(?=[\"'`.,:;)\]]*(?:\s|$)|[\"'`][:,]|</)",
    re.IGNORECASE,
)
#: Matches what GDAL takes for the file name of a URL whose query contains a slash.
_QUERY_TAIL_PATTERN = re.compile(r"(?<![^\s:])[^\s/]*[&=][^\s/]*(?=, band \d|:TIFF|: TIFF)")
#: For the parameter that holds a signature, the parameters that are issued with it.
_SIGNATURE_PARAMETERS = {
    # S3 and Google Cloud Storage, version 4.
    "x-amz-signature": r"x-amz-.*|response-.*",
    "x-goog-signature": r"x-goog-.*|response-.*",
    # Their version 2, CloudFront and Cloud CDN.
    "signature": r"signature|expires|policy|key-pair-id|hash-algorithm|keyname|urlprefix"
    r"|awsaccesskeyid|googleaccessid|x-amz-.*|response-.*",
    # Azure shared access signatures.
    "sig": r"sig|s[eiprstv]|s(dd|es|ip|pr|rt)|sk[estv]|s(ko|kt|ao|uo|c|kdut|duo)id|rsc[cdelt]",
}

#: The last URL that this process was given for each redacted name. It is never stored.
_urls_by_name: dict[str, str] = {}
#: The registered URLs whose end `_URL_IN_TEXT_PATTERN` cannot find.
_urls_with_spaces: set[str] = set()


def redact_url(path: str) -> str:
    """Return `path` without credentials. A local path or a redacted URL is returned unchanged.

    Args:
        path: A path or URL, or a GDAL virtual path or connection string that contains a URL.
    """
    start = _URL_START_PATTERN.search(path)
    if not start:
        return path
    prefix, scheme, rest = path[: start.start()], start[0], path[start.end() :]
    rest, suffix = _split_enclosing_syntax(prefix + scheme, rest)
    if scheme.endswith("?"):
        return f"{prefix}{scheme[:-1]}/{_redact_vsicurl_options(rest)}{suffix}"
    return f"{prefix}{scheme}{_redact_location(rest)}{suffix}"


def redact_secrets(text: str) -> str:
    """Redact each URL in a message. GDAL may quote only a URL's file name and query."""

    def redact_match(match: re.Match[str]) -> str:
        if match["url"]:
            url, brace, member = match[0].partition("}/")
            return redact_url(url) + brace + member
        return match[0] if is_redacted(match[0]) else "?..."

    for url in tuple(_urls_with_spaces):
        text = text.replace(url, redact_url(url))
    return _QUERY_TAIL_PATTERN.sub("...", _URL_IN_TEXT_PATTERN.sub(redact_match, text))


def is_redacted(path: str) -> bool:
    """Return whether `path` has a digest in place of its query."""
    return bool(_REDACTED_QUERY_PATTERN.search(path))


def register_url(path: str) -> str:
    """Return `redact_url(path)`, and let `get_registered_url` reverse that in this process."""
    name = redact_url(path)
    if name != path:
        _urls_by_name[name] = path
        if " " in path:
            _urls_with_spaces.add(path)
    return name


def unregister_url(name: str) -> None:
    """Forget the URL that was registered as `name`, if any."""
    _urls_by_name.pop(name, None)


def get_registered_url(name: str) -> str:
    """Return the URL that was last registered as `name`, or else `name` itself."""
    return _urls_by_name.get(name, name)


def _split_enclosing_syntax(prefix: str, rest: str) -> tuple[str, str]:
    """Split `rest` where a URL ends that `prefix` opened with a brace, a quote or `zip+`."""
    for opener, closer in (("{", "}"), ('"', '"'), ("+", "!")):
        if opener in prefix and closer in rest:
            index = rest.rindex(closer)
            return rest[:index], rest[index:]
    return rest, ""


def _redact_vsicurl_options(query: str) -> str:
    """Redact the options after `/vsicurl?`. All but `url` count as that URL's parameters."""
    options = query.split("&")
    url = next((unquote(option[4:]) for option in options if option.startswith("url=")), "")
    others = [option for option in options if not option.startswith("url=")]
    scheme = match[0] if (match := _URL_START_PATTERN.match(url)) else ""
    return scheme + _redact_location(url.removeprefix(scheme), *others)


def _redact_location(location: str, *extra_parameters: str) -> str:
    """Redact the part of a URL after its scheme."""
    location = _USER_INFO_PATTERN.sub("", location, count=1)
    resource, _, query = location.partition("?")
    parameters = [parameter for parameter in (*query.split("&"), *extra_parameters) if parameter]
    names = [parameter.partition("=")[0].lower() for parameter in parameters]
    unsigned_query = "&".join(
        parameter
        for name, parameter in zip(names, parameters, strict=True)
        if not any(
            signature in names and re.fullmatch(pattern, name)
            for signature, pattern in _SIGNATURE_PARAMETERS.items()
        )
    )
    if not unsigned_query:
        return resource
    if _REDACTED_QUERY_PATTERN.fullmatch(unsigned_query):
        return f"{resource}?{unsigned_query}"
    digest = hashlib.sha256(f"{resource}?{unsigned_query}".encode(errors="replace")).hexdigest()
    return f"{resource}?redacted={digest[:16]}"
