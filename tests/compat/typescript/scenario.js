// An activity, a timer, a signal, an update and a query, and then a shutdown, on whichever SDK is installed.
const assert = require('node:assert/strict');
const { Client, Connection } = require('@temporalio/client');
const { NativeConnection, Worker } = require('@temporalio/worker');
const { version, dependencies } = require('@temporalio/worker/package.json');

// Well under the minute that a poll lasts, which is how long a worker takes to stop if nothing ends its polls.
const MAX_SHUTDOWN_SECONDS = 20;

// A Nexus service, in the releases that have them.
function nexusOptions() {
  if (!dependencies['nexus-rpc']) return {};
  const nexus = require('nexus-rpc');
  const service = nexus.service('echo', { echo: nexus.operation() });
  return { nexusServices: [nexus.serviceHandler(service, { echo: async (context, text) => text })] };
}

async function main(address, name) {
  const client = new Client({ connection: await Connection.connect({ address }) });
  const connection = await NativeConnection.connect({ address });
  const worker = await Worker.create({
    connection,
    taskQueue: name,
    workflowsPath: require.resolve('./workflows'),
    activities: { greet: async (who) => `Hello, ${who}` },
    ...nexusOptions(),
  });
  const running = worker.run();
  const handle = await client.workflow.start('greeting', { workflowId: name, taskQueue: name });
  assert.equal(await handle.executeUpdate('rename', { args: ['Ada'] }), 3);
  assert.equal(await handle.query('currentName'), 'Ada');
  await handle.signal('release');
  assert.equal(await handle.result(), 'Hello, Ada');
  worker.shutdown();
  const limit = setTimeout(
    () => assert.fail(`The worker did not stop within ${MAX_SHUTDOWN_SECONDS} seconds.`),
    MAX_SHUTDOWN_SECONDS * 1000,
  );
  await running;
  clearTimeout(limit);
  await connection.close();
  console.log(`${version} works`);
}

main(...process.argv.slice(2));
