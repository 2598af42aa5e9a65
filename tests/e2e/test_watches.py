from perdure_model.resources.kinds import KINDS
from perdure_operator.kube.api import ResourceKey
from perdure_operator.kube.cache import ResourceCache
from perdure_operator.kube.watch import watch
from perdure_protocol.util.background import Background
from tests.e2e.proxy import Proxy
from tests.e2e.stack import SIGNAL
from tests.support.processes import eventually


async def test_the_watches_check_the_certificate_against_the_kubeconfigs_tls_server_name(stack, namespace, tmp_path):
    cache, background = ResourceCache(api=None), Background()
    with Proxy(stack.kubeconfig, tmp_path / "kubeconfig", tls_server_name="api.example") as proxy:
        background.spawn(watch(proxy.kubeconfig, cache))
        try:
            await eventually(lambda: proxy.is_watching("workflowsignals"))
            namespace.create(SIGNAL, "watched", {"workflowId": "absent", "signalName": "message"})
            await eventually(lambda: cache.get(KINDS[SIGNAL], ResourceKey(namespace.name, "watched")))
        finally:
            await background.close()
