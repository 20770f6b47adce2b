"""A resource as a person reaches it: with their kubeconfig, as kubectl would."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
import yaml
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration

from phasewise_operator.cluster.api import Kube, KubeError


class AccessError(Exception):
    """The message is for the user."""


@asynccontextmanager
async def as_user(kubeconfig: str | None, context: str | None, namespace: str | None) -> AsyncIterator[Kube]:
    configuration = Configuration()
    try:
        contexts, current = config.list_kube_config_contexts(kubeconfig)
        await config.load_kube_config(kubeconfig, context, configuration, persist_config=False)
    except (config.ConfigException, OSError, yaml.YAMLError, TypeError) as error:
        raise AccessError(f"cannot use your kubeconfig: {error}") from None
    chosen = next((each for each in contexts if each["name"] == context), current)
    async with ApiClient(configuration) as client:
        try:
            yield Kube(client, namespace or chosen["context"].get("namespace") or "default")
        except KubeError as error:
            raise AccessError(f"the cluster refuses: {error}") from None
        except (aiohttp.ClientError, OSError) as error:
            raise AccessError(f"cannot reach the cluster at {configuration.host}: {error!r}") from None
