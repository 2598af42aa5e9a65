const { condition, proxyActivities, setHandler, defineQuery, defineSignal, defineUpdate, sleep } =
  require('@temporalio/workflow');

const { greet } = proxyActivities({ startToCloseTimeout: '1 minute' });

exports.greeting = async function greeting() {
  let name = '';
  let released = false;
  setHandler(defineUpdate('rename'), (given) => {
    name = given;
    return name.length;
  });
  setHandler(defineQuery('currentName'), () => name);
  setHandler(defineSignal('release'), () => {
    released = true;
  });
  await condition(() => released);
  await sleep(10);
  return await greet(name);
};
